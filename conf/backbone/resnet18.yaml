name: resnet18.tv_in1k
image_size: 160
lr: 2e-3
head_lr_factor: 3
scratch_lr: 2e-3
