name: null # such as convnext_tiny.fb_in22k
image_size: 224
# Low enough for transformers; convolutional networks often take more.
lr: 2e-4
scratch_lr: 1e-3
