name: cacd
root: ${oc.env:CORAL_DATA_DIR,data}/cacd
paper_ages: ${oc.select:unless_given.paper_ages,false}
faces: true
margin: true
augment: {flip: true, min_scale: 0.8, rotation: 11, colour: 0.2, erase: 0.25}
