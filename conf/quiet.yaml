# Hydra itself writes no logs and no copies of the configuration.
defaults:
  - override /hydra/job_logging: disabled
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
