"""The GPU tests and every GPU figure in one run, the most important first. With --weights it needs no network.

Each result is printed as soon as it is ready, and a second run continues the accuracy runs where the first stopped.
"""

import subprocess
import sys

from benchmarks import accuracy, speed
from benchmarks.measuring import print_hardware

options = accuracy.parse_options(__doc__)
print_hardware()
speed.run(["training", "prediction"], trials=1)
accuracy.run(options, [recipe for recipe in accuracy.FIRST if recipe in options.only], seeds=[0])
tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "4"], check=False)
accuracy.run(options, options.only)
speed.run(["commands", "cache", "backbones"], faces=options.root)
sys.exit(tests.returncode)
