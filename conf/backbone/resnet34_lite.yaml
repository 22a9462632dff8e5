name: resnet34.tv_in1k
stages: 3
frozen: 1
image_size: 160
lr: 2e-3
head_lr_factor: 10
scratch_lr: 2e-3
