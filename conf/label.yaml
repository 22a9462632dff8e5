defaults:
  - train@_global_
  - _self_
  - override dataset: folder
  - override experiment: instant

dataset:
  root: null
token: ${oc.env:CORAL_TOKEN,null}

hydra:
  run:
    dir: .
  help:
    template: |
      Label a folder of images in the browser, with a model that learns as you go. Or check doubted labels.

        coral-lightning label input=photos 'ranks=[none,mild,severe]' output=labels.csv
        coral-lightning label input=outputs/folds/report/suspects.csv output=labels.csv

      input   A folder of images, or the suspects.csv that report writes.
      ranks   The grades, lowest first. There may be up to 32.
      output  The table to write. If it exists, it is continued, and its other columns are kept.
      host    The address to listen on. The default, 127.0.0.1, lets only this machine in. Any other needs a token.
      port    The default is 8000.

      These keys work as in train: dataset.pattern or dataset.regex to name the subjects, dataset.groups, dataset.ignore,
      dataset.white_level, dataset.label_column, backbone and image_size. With suspects.csv, dataset.root says where the
      images are. This command needs the web extra.
