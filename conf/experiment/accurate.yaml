# @package _global_
# A stronger backbone on larger images, with averaged weights.
defaults:
  - override /backbone: convnext_tiny

recipe: accurate
optimizer: {average: 0.99}
