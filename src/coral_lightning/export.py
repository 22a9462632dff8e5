"""Write a model as one ONNX file."""

from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_command, typed
from coral_lightning.errors import require_extra


@dataclass
class ExportOptions:
    model: str = MISSING
    output: str = MISSING
    decoding: str | None = None
    level: float = 0.9


def export(config: DictConfig) -> None:
    options: ExportOptions = typed(config)
    output = output_file(options.output, ".onnx")
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    from coral_lightning.inference.onnx_export import export_onnx
    from coral_lightning.inference.predictor import load

    predictor = load(Path(options.model), device="cpu", decoding=options.decoding)
    if problem := predictor.interval_problem(options.level):
        print(problem)
    difference = export_onnx(predictor, output, options.level)
    print(f"Wrote {output}. In onnxruntime its probabilities are within {difference:.1e} of PyTorch's.")


def main() -> None:
    run_command("export", ExportOptions, export)


if __name__ == "__main__":
    main()
