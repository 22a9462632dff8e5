# convnext_atto for your own images, and resnet34 for the face sets. Keys that you set here win.
name: auto
image_size: null
scratch_lr: null
