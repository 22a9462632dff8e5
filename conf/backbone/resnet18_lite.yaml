# The last stage costs the most and suits ImageNet's classes best; the first needs no training.
name: resnet18.tv_in1k
stages: 3
frozen: 1
image_size: 160
lr: 2e-3
head_lr_factor: 15
scratch_lr: 2e-3
