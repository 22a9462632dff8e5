name: morph2
root: ${oc.env:CORAL_DATA_DIR,data}/morph2
paper_ages: ${oc.select:unless_given.paper_ages,false}
faces: true
margin: true
# The paper's central 140 x 140 of a 200 x 240 portrait, as shares, since some files are twice that size.
window: [0.7, 0.58333]
# Upright and evenly lit, so turn and recolour less.
augment: {flip: true, min_scale: 0.85, rotation: 5, colour: 0.1, erase: 0.25}
