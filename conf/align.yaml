defaults:
  - align_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Align faces as the CORAL paper does, with the eyes level and the tip of the nose at the centre.

        coral-lightning align input=photos output=aligned

      width, height  The size of the new images in pixels. The default is 200 by 240.
      eye_distance   The distance between the eyes in pixels. By default, they take up the same share of the width as
                     they do on average in your photos.
      landmarks      The file of dlib's 68-point landmark model. The default is the system's copy.

      This command needs the faces extra. It also takes overwrite.
