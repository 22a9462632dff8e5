# @package _global_
defaults:
  - override /backbone: resnet18_lite

recipe: fast
image_size: 96
optimizer: {epochs: 2, min_steps: 200}
