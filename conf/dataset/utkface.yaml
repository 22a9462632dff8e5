name: utkface
root: ${oc.env:CORAL_DATA_DIR,data}/utkface
paper_ages: ${oc.select:unless_given.paper_ages,false}
faces: true
margin: true
augment: {flip: true, min_scale: 0.8, rotation: 11, colour: 0.2, erase: 0.25}
# Median landmarks of 200 training images, from faces.framing.measure_framing.
framing:
  size: [200, 200]
  points:
    - [0.2236, 0.2977]
    - [0.3758, 0.3094]
    - [0.6035, 0.3086]
    - [0.757, 0.2969]
    - [0.4897, 0.2875]
    - [0.4883, 0.518]
    - [0.4887, 0.589]
    - [0.3138, 0.6877]
    - [0.6682, 0.6867]
