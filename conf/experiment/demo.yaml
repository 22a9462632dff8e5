# @package _global_
defaults:
  - override /dataset: synthetic
  - override /backbone: tiny

recipe: demo
optimizer: {epochs: 6, min_steps: 200}
