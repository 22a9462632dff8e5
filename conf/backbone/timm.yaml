name: null # such as convnext_tiny.fb_in22k
image_size: 224
lr: null # chosen from the weights
scratch_lr: 1e-3
