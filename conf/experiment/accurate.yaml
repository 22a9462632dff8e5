# @package _global_
# A stronger backbone on larger images.
defaults:
  - override /backbone: convnext_tiny

recipe: accurate
