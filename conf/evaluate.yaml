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
        coral-lightning evaluate model=best.ckpt dataset.root=moved-photos output=scores
        coral-lightning evaluate model=best.ckpt dataset=table dataset.file=new.csv by=site output=scores

      model          A run directory, a checkpoint or an ONNX file. A list of runs or checkpoints is an ensemble.
      dataset        The images, given as for train. Without it, the model's own test split is scored.
      split          The images to score: all, train, val or test. The default is test if the data marks it, or else all.
      by             The columns to break the metrics down by. The default is those with few values, except for ids.
      stress         Whether to also score darker, blurred, padded and otherwise changed images. The default is false.
      prevalence     The share of positives in your population, at which to also give PPV and NPV.
      dataset.faces  Whether to find and frame the one face in each whole photo. The default is false.
      embed_images   Whether to show the worst errors in report.html. The default is false.

      These keys work as in predict: level, intervals, white_level, flip, precision, device, decoding, overwrite, plugins.
