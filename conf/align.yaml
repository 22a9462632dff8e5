defaults:
  - align_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Centre faces as the paper does: eyes level, nose tip in the middle. Needs the faces extra.

        coral-lightning align input=photos output=aligned

      width, height  the canvas (200, 240)
      eye_distance   in pixels (the set's mean, with each image scaled to the canvas width)
      landmarks      dlib's 68-point model (the system's copy)
