# The experiment's backbone; or else convnext_atto for your own images, and resnet34 for the face sets.
name: auto
follows_recipe: true
scratch_lr: null
