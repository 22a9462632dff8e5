defaults:
  - compare_schema
  - quiet
  - _self_
  - dataset: null

hydra:
  help:
    template: |
      Score several models on the same images, and say whether they differ.

        coral-lightning compare 'models=[in-use.onnx,outputs/new-run]' dataset=table dataset.file=new.csv output=compared

      models   Two or more run directories, checkpoints or ONNX files.
      dataset  The images, given as for train. Without it, the first model's test split is used. Images and subjects
               that any of the models has learned from are left out.
      split    The images to score: all, train, val or test. The default is test if the data marks it, or else all.
      target   The target to compare, if a model has several.

      This command also takes level, device, overwrite and plugins.
