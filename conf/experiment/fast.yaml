# @package _global_
recipe: fast
unless_given: {backbone: resnet18_lite, image_size: 96, epochs: 2, min_steps: 200}
