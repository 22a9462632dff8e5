name: convnext_tiny.fb_in22k
image_size: 192
lr: 2e-4
scratch_lr: 1e-3
