"""The console script: `coral-lightning <command> key=value ...`."""

import sys
from importlib import import_module

from coral_lightning.errors import explain
from coral_lightning.version import __version__

COMMANDS = {
    "label": "label a folder of images in the browser",
    "check": "read and split the data, and show the result without training",
    "train": "fit a model and score it on the test split",
    "predict": "label new images",
    "evaluate": "score a model on labelled images",
    "calibrate": "adapt a model to a new site, or give it an operating point",
    "compare": "score several models on the same images",
    "export": "write a model as one ONNX file",
    "serve": "put a model behind HTTP",
    "report": "compare the runs under a folder",
    "align": "centre faces as the paper does",
    "convert": "turn a checkpoint of the paper's authors into one of ours",
}


def main() -> None:
    command = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    usage = "\n".join(
        [
            "Usage: coral-lightning COMMAND key=value ...\n",
            *(f"  {name:<9} {job}" for name, job in COMMANDS.items()),
            "\nEach command has a --help. For a first try: coral-lightning train experiment=demo",
        ]
    )
    if command in COMMANDS:
        try:
            import_module(f"coral_lightning.{command}").main()
        except ModuleNotFoundError as error:  # such as Hydra, without which a command cannot report its own errors
            sys.exit(f"Error: {explain(error)}")
    elif command == "--version":
        print(__version__)
    elif command in ("-h", "--help"):
        print(usage)
    else:
        sys.exit(f"Error: there is no command {command!r}.\n{usage}")


if __name__ == "__main__":
    main()
