# @package _global_
# The recipe of the authors' released code, which produced their published logs.
defaults:
  - override /backbone: resnet34

recipe: paper
batch_size: 256
fill_last_batch: false
augment: false # leaves the random crop
dataset: {paper_ages: true}
backbone: {pretrained: false, normalize: false, zero_init_residual: false}
head: {ordered: false, start_from_labels: false, refit: false}
optimizer: {lr: 5e-4, weight_decay: 0, bias_lr_factor: 1, schedule: constant, epochs: 200, min_steps: 0}
trainer: {precision: 32-true}
