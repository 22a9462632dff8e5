name: folder
root: ${oc.env:CORAL_DATA_DIR,data}/folder
# Colour, size, direction or one small defect may be the grade, so images are only nudged.
augment: {shift: 0.03}
