# Keys that are not set here have their defaults in src/coral_lightning/settings.py.
defaults:
  - train_schema
  - quiet
  - _self_
  - dataset: null
  - backbone: auto
  - head: auto
  - logger: csv
  - callbacks: null
  - experiment: null

# Lightning's own names. null leaves the choice to us or to Lightning.
trainer:
  accelerator: auto
  devices: 1
  num_nodes: 1
  strategy: auto
  precision: auto
  max_epochs: null
  min_epochs: null
  max_steps: null
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  check_val_every_n_epoch: null
  val_check_interval: null
  num_sanity_val_steps: 0
  log_every_n_steps: null
  accumulate_grad_batches: null
  gradient_clip_val: null
  gradient_clip_algorithm: null
  sync_batchnorm: null
  deterministic: null
  benchmark: null
  detect_anomaly: null
  fast_dev_run: null
  profiler: null
  enable_progress_bar: true
  enable_model_summary: false

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}-sweep
  help:
    template: |
      Train a model, and score its best epoch on the test split.

        coral-lightning train experiment=demo
        coral-lightning train dataset=folder dataset.root=photos 'dataset.ranks=[none,mild,severe]'
        coral-lightning train dataset=table dataset.file=labels.csv dataset.group_column=patient
        coral-lightning train -m dataset=utkface head=coral,or_cnn,cross_entropy seed=0,1,2
        coral-lightning train dataset=folder dataset.root=more-photos init=outputs/my-run time_budget=60
        coral-lightning train resume=outputs/my-run

      dataset     The data: folder, table, utkface, morph2, afad, cacd or synthetic.
      experiment  The recipe: instant, fast, accurate, scratch, paper, demo or smoke.
      backbone    The network: auto, convnext_atto, convnext_tiny, resnet34, timm (with backbone.name) and others.
      head        The method: coral, or_cnn, cross_entropy, corn, regression or soft_labels.
      logger      Where to log: csv, tensorboard, wandb, mlflow or none.
      init        A trained model to start from. time_budget is the number of seconds that the run may take.

      Other common keys are seed, batch_size, image_size, trainer.max_epochs, trainer.devices, callbacks=early_stopping,
      dataset.pattern, dataset.fold, dataset.resplit, plugins, hydra.run.dir and overwrite.

      To see how the data will be split, give the same keys to: coral-lightning check output=checked
      To see every key, run: coral-lightning train dataset=folder --cfg job
