name: vgg16.tv_in1k
image_size: 120
# With no batch normalisation, it needs far lower rates.
lr: 1e-4
scratch_lr: 1e-4
