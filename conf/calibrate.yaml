defaults:
  - calibrate_schema
  - quiet
  - _self_
  - dataset: null

hydra:
  help:
    template: |
      Adapt a model to labelled images from a new site, give it an operating point, or do both.

        coral-lightning calibrate model=outputs/my-run dataset=table dataset.file=site-b.csv output=site-b.ckpt
        coral-lightning calibrate model=outputs/my-run at_least=2 sensitivity=0.9 output=screening.ckpt
        coral-lightning calibrate model=model.onnx dataset=folder dataset.root=site-b output=site-b.onnx

      model        A run directory, a checkpoint or an ONNX file.
      output       The new model: a .ckpt file, or an .onnx file if the model is one.
      dataset      The new site's images, given as for train. About 100 give a good result. Without it, an operating
                   point is chosen on the model's own validation images.
      split        The images to use: all, which is the default, or train, val or test.
      at_least     The lowest rank that counts as positive. predict and evaluate then give a decision.
      sensitivity  The share of positives that must not get "no". The promise holds with 95% confidence.
      specificity  The share of negatives that must not get "yes". With both, the rest get "refer".
      target       The target of the operating point, if the model has several.

      This command also takes level, device, overwrite and plugins.
