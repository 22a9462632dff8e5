defaults:
  - predict_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Label an image, a folder or a glob. Without output, print.

        coral-lightning predict model=outputs/my-run input=photo.jpg
        coral-lightning predict model=best.ckpt input=photos output=predicted.csv probabilities=true
        coral-lightning predict 'model=[run0,run1,run2]' 'input=photos/*.png' level=0.95
        coral-lightning predict model=outputs/ages input=party.jpg faces=true

      level          coverage of the interval (0.9)
      probabilities  add the probability of each rank and of exceeding it (false)
      flip           average with the mirrored image (false)
      precision      fp32, bf16, or auto for bf16 where it is faster (fp32)
      device         auto, cpu, cuda:0 ...
      decoding       head or least_cost (as trained)
      faces          find and frame each face in whole photos (false); also faces_like, landmarks
