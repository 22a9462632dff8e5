name: inception_v3.tv_in1k
image_size: 299
lr: 1e-3
scratch_lr: 1e-3
