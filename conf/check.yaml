defaults:
  - train@_global_
  - _self_

hydra:
  run:
    dir: .
  help:
    template: |
      Read and split the data as train would, and show the result. Nothing is trained.

        coral-lightning check dataset=folder dataset.root=photos output=checked
        coral-lightning check dataset=table dataset.file=labels.csv embed_images=true output=checked

      It takes the keys of train, and writes splits.csv and report.html. The report counts the images by rank and split,
      says which subjects were found and how, and shows the copies, the conflicting labels and the unreadable files.
      The exit status is 1 if train would stop at this data.

      output        The folder for the two files.
      embed_images  Whether to show a few subjects and sets of copies as pictures. The default is false.
