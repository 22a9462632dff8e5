# @package _global_
# A stronger backbone on larger images, with averaged weights.
recipe: accurate
unless_given: {backbone: convnext_tiny}
optimizer: {average: 0.99}
