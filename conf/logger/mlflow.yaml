_target_: pytorch_lightning.loggers.MLFlowLogger
extra: mlflow
experiment_name: coral_lightning
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,"sqlite:///mlflow.db"}
