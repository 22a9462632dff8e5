"""Every speed and accuracy figure that needs a GPU, in one run. With --weights it needs no network."""

from benchmarks import accuracy, speed
from benchmarks.measuring import print_hardware

options = accuracy.parse_options(__doc__)
print_hardware()
speed.run(faces=options.root)
accuracy.run(options)
