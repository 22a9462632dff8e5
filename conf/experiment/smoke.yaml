# @package _global_
# A few seconds on a CPU. It shows that everything runs, not that it learns well.
defaults:
  - override /dataset: synthetic

recipe: smoke
unless_given: {backbone: tiny, epochs: 2, min_steps: 0, synthetic_images: 300}
