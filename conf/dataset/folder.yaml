name: folder
root: ${oc.env:CORAL_DATA_DIR,data}/folder
# Colour, size, direction or one small defect may be the grade, so images are only nudged, and mirrors are tried first.
augment: {shift: 0.03, try_flips: true}
