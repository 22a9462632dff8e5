# The depthwise filters' gradients take up to a third of a step on a CPU, and training them gains little.
name: convnext_atto.d2_in1k
frozen_depthwise: true
image_size: 160
lr: 1.2e-3
head_lr_factor: 6
scratch_lr: 1e-3
