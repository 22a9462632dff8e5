defaults:
  - report_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Compare all the runs under a folder, and write report.html, summary.csv and summary.md.

        coral-lightning report runs=outputs/sweep
        coral-lightning report runs=outputs output=comparison

      The folds of a cross-validation are pooled. They also give out_of_fold.csv, with each image's prediction, and
      suspects.csv, with the least believable labels first.

      output     The folder for the files. The default is the folder named report inside runs.
      overwrite  Whether to replace files that you have edited. The default is false.
