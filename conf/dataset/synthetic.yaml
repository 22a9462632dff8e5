name: synthetic
count: ${oc.select:unless_given.synthetic_images,1500}
augment: {flip: true, flip_vertical: true}
