defaults:
  - convert_schema
  - quiet
  - _self_
  - dataset: null

hydra:
  help:
    template: |
      Turn a best_model.pt from the authors of the CORAL paper into a checkpoint for predict, evaluate and export.

        coral-lightning convert input=best_model.pt dataset=morph2 output=morph2.ckpt

      dataset  The dataset that the model was trained on: morph2, afad, cacd or utkface.
