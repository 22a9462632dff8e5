# @package _global_
# The recipe of the authors' released code, which produced their published logs.
recipe: paper
unless_given: {backbone: resnet34, batch_size: 256, epochs: 200, min_steps: 0, paper_ages: true}
fill_last_batch: false
augment: false # leaves the random crop
backbone: {pretrained: false, normalize: false, zero_init_residual: false}
head: {ordered: false, start_from_labels: false, refit: false}
optimizer: {lr: 5e-4, weight_decay: 0, bias_lr_factor: 1, schedule: constant}
trainer: {precision: 32-true}
