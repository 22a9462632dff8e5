name: synthetic
augment: {flip: true, flip_vertical: true}
