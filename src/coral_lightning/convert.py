"""Turn a checkpoint of the CORAL paper's authors into one of ours."""

from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_from_shell, typed
from coral_lightning.cli.options import CommandOptions
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.outputs import OutputGuard


@dataclass
class ConvertOptions(CommandOptions):
    input: str = MISSING
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)


def convert(config: DictConfig) -> None:
    options: ConvertOptions = typed(config)
    output = output_file(options.output, ".ckpt")
    guard = OutputGuard("convert", [output], [options.input], options.overwrite)
    from coral_lightning.runs.authors import from_authors
    from coral_lightning.runs.checkpoint import pack, write_checkpoint

    model = from_authors(Path(options.input).expanduser(), options.dataset)
    with guard.writing(output) as file:
        write_checkpoint(pack(model), file)
    print(f"Wrote {output}: a {model.spec.architecture.head} head for the ages {model.spec.scale}.")


def main() -> None:
    run_from_shell("convert", ConvertOptions, convert)


if __name__ == "__main__":
    main()
