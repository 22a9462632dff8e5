defaults:
  - export_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Write a model as one ONNX file, checked against PyTorch. Needs the export extra.

        coral-lightning export model=outputs/my-run output=model.onnx
        coral-lightning export 'model=[run0,run1]' precision=int8 output=small.onnx

      precision  fp32, or int8, which needs the run's images; dataset.root says where they have moved (fp32)
      level      default coverage of the interval outputs (0.9); also intervals=per_rank
      flip       average with the mirrored image (false)
      decoding   head or least_cost (as trained)
      Also: overwrite, plugins
