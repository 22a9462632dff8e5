name: convnext_tiny.fb_in22k
frozen: 1
frozen_depthwise: true
image_size: 192
keeps_shape: true
lr: 4e-4
head_lr_factor: 10
scratch_lr: 1e-3
