"""Put a model behind HTTP, with a page for people and an endpoint for programs."""

from dataclasses import dataclass

from omegaconf import DictConfig

from coral_lightning.cli.entry import run_from_shell, typed
from coral_lightning.cli.options import InferenceOptions
from coral_lightning.errors import require_extra


@dataclass
class ServeOptions(InferenceOptions):
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = None


def serve(config: DictConfig) -> None:
    options: ServeOptions = typed(config)
    require_extra("web", "fastapi", "uvicorn", "python_multipart")
    from coral_lightning.web.server import listen, run
    from coral_lightning.web.serving import MOST_BYTES, serving_app

    with listen(options.host, options.port) as listener:
        run(serving_app(options.load(), options.level), listener, options.token, MOST_BYTES)


def main() -> None:
    run_from_shell("serve", ServeOptions, serve)


if __name__ == "__main__":
    main()
