defaults:
  - export_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Write a model as one ONNX file, which runs without PyTorch. The file is checked before it is written.

        coral-lightning export model=outputs/my-run output=model.onnx
        coral-lightning export 'model=[run0,run1]' precision=int8 output=small.onnx

      precision  Either fp32, which is the default, or int8. INT8 needs the run's images, so add dataset.root if they
                 have moved.
      level      The share of images whose interval should hold the true label. The default is 0.9.
      intervals  Either overall, which is the default, or per_rank to cover rare ranks too.
      flip       Whether to average with the mirrored image. The default is false.
      decoding   The rule that picks a rank: head or least_cost. The default is as in training.

      This command needs the export extra. It also takes overwrite and plugins.
