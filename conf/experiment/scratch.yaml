# @package _global_
# The default recipe with no pretraining, and so more epochs.
recipe: scratch
unless_given: {backbone: resnet34, epochs: 40, min_steps: 1000}
backbone: {pretrained: false}
