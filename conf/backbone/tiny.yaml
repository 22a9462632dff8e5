name: tiny
pretrained: false
image_size: 56
lr: 3e-3
scratch_lr: 1e-2
