name: afad
root: ${oc.env:CORAL_DATA_DIR,data}/afad
paper_ages: ${oc.select:unless_given.paper_ages,false}
faces: true
margin: true
# Many images are tiny, so zoom in less.
augment: {flip: true, min_scale: 0.85, rotation: 11, colour: 0.2, erase: 0.25}
