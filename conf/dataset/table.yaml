defaults:
  - folder
  - _self_

name: table
root: null # the folder of dataset.file
