_target_: pytorch_lightning.loggers.WandbLogger
extra: wandb
project: coral_lightning
offline: false
