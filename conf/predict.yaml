defaults:
  - predict_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Label an image, a folder, a glob or a table of paths. Without output, the rows are printed.

        coral-lightning predict model=outputs/my-run input=photo.jpg
        coral-lightning predict model=best.ckpt input=photos output=predicted.csv probabilities=true
        coral-lightning predict 'model=[run0,run1,run2]' 'input=photos/*.png' level=0.95
        coral-lightning predict model=outputs/ages input=party.jpg faces=true

      model          A run directory, a checkpoint or an ONNX file. A list of runs or checkpoints is an ensemble.
      level          The share of images whose interval should hold the true label. The default is 0.9.
      intervals      Either overall, which is the default, or per_rank to cover rare ranks too.
      heatmaps       A folder for pictures of where the model looks.
      white_level    The value that counts as white in images of more than 8 bits. The default is the model's.
      probabilities  With true, adds the probability of each rank, and of being above it.
      flip           With true, averages with the mirrored image.
      precision      Either fp32, which is the default, or bf16, or auto for bf16 where it is faster.
      device         Either auto, which is the default, or cpu, or a GPU such as cuda:0.
      decoding       The rule that picks a rank: head or least_cost. The default is as in training.
      faces          With true, finds and frames each face in whole photos. It can take faces_like and landmarks.

      A table keeps its other columns. It is read with dataset.root, dataset.path_column, dataset.sheet,
      dataset.case_column and dataset.box_columns. You can also give overwrite and plugins.
