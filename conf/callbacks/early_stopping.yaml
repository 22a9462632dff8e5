early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: val_mae
  patience: 3
