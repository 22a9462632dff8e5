defaults:
  - export_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Write a model as one ONNX file, checked against PyTorch. Needs the export extra.

        coral-lightning export model=outputs/my-run output=model.onnx

      level     coverage of the interval outputs (0.9)
      decoding  head or least_cost (as trained)
