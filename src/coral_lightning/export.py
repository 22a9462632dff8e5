"""Write a model or an ensemble as one ONNX file."""

from dataclasses import dataclass, field

from omegaconf import MISSING, DictConfig

from coral_lightning.cli.entry import output_file, run_from_shell, typed
from coral_lightning.cli.options import ModelOptions
from coral_lightning.configuration.stored import with_absolute_paths
from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.outputs import OutputGuard


@dataclass
class ExportOptions(ModelOptions):
    output: str = MISSING
    dataset: DatasetSettings = field(default_factory=DatasetSettings)  # where the images are now, for INT8


def export(config: DictConfig) -> None:
    options: ExportOptions = typed(with_absolute_paths(config))
    output = output_file(options.output, ".onnx")
    require_choice("precision", options.precision, ["fp32", "int8"])
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    guard = OutputGuard("export", [output], options.models, options.overwrite)
    from coral_lightning.inference.loading import load
    from coral_lightning.inference.predictor import Predictor
    from coral_lightning.inference.torch_backend import TorchBackend
    from coral_lightning.model.backbones import weights_licence
    from coral_lightning.shipping import onnx_export
    from coral_lightning.shipping.onnx_file import calibrated_file
    from coral_lightning.shipping.quantise import quantise

    predictor = load(options.models, "cpu", flip=options.flip, decoding=options.decoding, intervals=options.intervals)
    if not isinstance(backend := predictor.backend, TorchBackend):
        raise UserError("That is an ONNX file already. Export from its run directory or checkpoint.")
    predictor.cutoffs(options.level)  # refuses a wrong level before the work
    encoders, verdict = onnx_export.export_encoders(backend), ""
    if options.precision == "int8":
        quantised = quantise(encoders, backend, options.dataset)
        encoders, verdict = quantised.encoders, quantised.verdict
        predictor = Predictor(backend := TorchBackend(quantised.models, "cpu", flip=options.flip), options.intervals)
    content = calibrated_file(onnx_export.join_decoder(encoders, backend), predictor, options.level, options.flip)
    if options.precision == "fp32":
        difference = onnx_export.difference_from_torch(content, predictor, options.level)
        verdict = f"In onnxruntime its probabilities are within {difference:.1e} of PyTorch's."
    with guard.writing(output) as partial:
        partial.write_bytes(content)
    print(*predictor.problems(options.level), f"Wrote {output}, {len(content) / 1e6:.1f} MB. {verdict}", sep="\n")
    # A checkpoint does not record where its first weights came from, so the sentence has to be conditional.
    for name, model in {model.spec.architecture.backbone: model for model in backend.models}.items():
        if licence := weights_licence(model.network.backbone):
            print(f"If you trained from the published weights of {name}, their licence applies: {licence}.")


def main() -> None:
    run_from_shell("export", ExportOptions, export)


if __name__ == "__main__":
    main()
