name: folder
root: ${oc.env:CORAL_DATA_DIR,data}/folder
# Colour, size, direction or one small defect may be the grade, so images are at most mirrored, and only on evidence.
augment: {flip: auto, flip_vertical: auto}
