defaults:
  - report_schema
  - quiet
  - _self_

hydra:
  help:
    template: |
      Compare every run under a folder: report.html, summary.csv and summary.md.
      Folds are pooled, and add out_of_fold.csv and suspects.csv.

        coral-lightning report runs=outputs/sweep
        coral-lightning report runs=outputs output=comparison

      output  where the files go (RUNS/report); also overwrite
