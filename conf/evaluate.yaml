defaults:
  - evaluate_schema
  - quiet
  - _self_
  - dataset: null

hydra:
  help:
    template: |
      Score a model on its own test split, or on other labelled images.

        coral-lightning evaluate model=outputs/my-run output=scores
        coral-lightning evaluate model=best.ckpt dataset.root=/new/place output=scores
        coral-lightning evaluate model=best.ckpt dataset=table dataset.file=new.csv by=site output=scores

      dataset       as for train; without it, the model's own test split
      split         auto (test if the data marks one, else all), all, train, val, test
      by            columns to break the metrics down by (all with few values)
      embed_images  show the worst errors in report.html (false)
      Also, as for predict: level, intervals, white_level, flip, precision, device, decoding, overwrite, plugins,
      and a list or an ONNX file as model
