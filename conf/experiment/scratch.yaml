# @package _global_
# The default recipe with no pretraining, and so more epochs.
defaults:
  - override /backbone: resnet34

recipe: scratch
backbone: {pretrained: false}
optimizer: {epochs: 40, min_steps: 1000}
