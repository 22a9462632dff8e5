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

      It takes the keys of train, and writes splits.csv and report.html into output. The report gives the counts by
      rank and split, the subjects and how they are known, the copies, conflicting labels and unreadable files.
      The exit status is 1 if train would stop at this data.

      embed_images  show a few subjects and sets of copies as pictures (false)
