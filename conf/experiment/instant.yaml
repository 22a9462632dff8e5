# @package _global_
# A first model in seconds: the backbone stays frozen, and the head is fitted in closed form.
recipe: instant
unless_given: {backbone: convnext_atto, image_size: 160}
head: {closed_form: true}
