defaults:
  - predict_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Label an image, a folder, a glob or a table of paths, with a run, a checkpoint or an ONNX file. Without output, print.

        coral-lightning predict model=outputs/my-run input=photo.jpg
        coral-lightning predict model=best.ckpt input=photos output=predicted.csv probabilities=true
        coral-lightning predict 'model=[run0,run1,run2]' 'input=photos/*.png' level=0.95
        coral-lightning predict model=outputs/ages input=party.jpg faces=true

      level          coverage of the interval (0.9)
      intervals      overall, or per_rank to cover rare ranks too (overall)
      heatmaps       a folder for pictures of where the model looks
      white_level    what counts as white in images deeper than 8 bits (the model's)
      probabilities  add the probability of each rank and of exceeding it (false)
      flip           average with the mirrored image (false)
      precision      fp32, bf16, or auto for bf16 where it is faster (fp32)
      device         auto, cpu, cuda:0 ...
      decoding       head or least_cost (as trained)
      faces          find and frame each face in whole photos (false); also faces_like, landmarks
      Also: overwrite, plugins; and for a table, dataset.root, dataset.path_column, dataset.sheet
