"""Label a folder of images in the browser, or go through doubted labels."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf

from coral_lightning.cli.entry import output_file, run_from_shell
from coral_lightning.configuration.stored import settings_from, with_absolute_paths
from coral_lightning.errors import require_extra
from coral_lightning.settings import TrainSettings

_OWN_KEYS = ("input", "output", "ranks", "host", "port", "token")


@dataclass(frozen=True)
class LabelOptions(TrainSettings):
    input: str = MISSING
    output: str = MISSING
    ranks: list[Any] | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None


def label(config: DictConfig) -> None:
    keys: Any = OmegaConf.to_container(with_absolute_paths(config), resolve=True, throw_on_missing=True)
    source, output, ranks, host, port, token = map(keys.pop, _OWN_KEYS)
    table = output_file(output, ".csv").absolute()
    require_extra("web", "fastapi", "uvicorn")
    from coral_lightning.web.labelling.app import MOST_BYTES, labelling_app
    from coral_lightning.web.labelling.opening import open_labelling
    from coral_lightning.web.server import listen, run

    with (
        listen(host, port) as listener,
        open_labelling(Path(source).expanduser().absolute(), table, ranks, settings_from(keys)) as work,
    ):
        run(labelling_app(work), listener, token, MOST_BYTES)
        print(f"The labels are in {table}. Train with:\n  {work.command}")


def main() -> None:
    run_from_shell("label", LabelOptions, label)


if __name__ == "__main__":
    main()
