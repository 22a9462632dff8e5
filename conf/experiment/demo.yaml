# @package _global_
defaults:
  - override /dataset: synthetic

recipe: demo
unless_given: {backbone: tiny, epochs: 6, min_steps: 200}
