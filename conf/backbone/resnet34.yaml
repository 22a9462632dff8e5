name: resnet34.tv_in1k
image_size: 120
lr: 1e-3
scratch_lr: 2e-3
