# The gradients of the first stage and of the depthwise filters are slow to compute on a CPU, and gain little.
name: convnext_atto.d2_in1k
frozen: 1
frozen_depthwise: true
image_size: 128
detailed_size: 192
keeps_shape: true
epochs: 4
lr: 3.2e-3
head_lr_factor: 3
scratch_lr: 1e-3
