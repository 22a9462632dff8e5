_target_: pytorch_lightning.loggers.TensorBoardLogger
extra: tensorboard
name: logs
default_hp_metric: false
