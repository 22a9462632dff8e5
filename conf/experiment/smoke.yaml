# @package _global_
# A few seconds on a CPU: shows that everything runs, not that it learns well.
defaults:
  - override /dataset: synthetic
  - override /backbone: tiny

recipe: smoke
dataset: {count: 300}
optimizer: {epochs: 2, min_steps: 0}
