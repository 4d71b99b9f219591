"""The package stage: put around the graphs all that a user needs, and seal the folder."""

import shutil
import tempfile
from pathlib import Path

from transformers import PreTrainedModel

from onnxkiln_workers.contract.report import FileEntry, Report
from onnxkiln_workers.exporters.checkpoint.model_files import save_configs
from onnxkiln_workers.exporters.optimum.resolve import Checkpoint
from onnxkiln_workers.pipeline.package.provenance import file_entry
from onnxkiln_workers.reporting.model_card import write_card

REPORT = "report.json"


def add_model_files(checkpoint: Checkpoint, model: PreTrainedModel, folder: Path) -> None:
    """What a loader reads beside the graphs. It comes first, so that the checks run on it."""
    folder.mkdir(parents=True)
    save_configs(model, folder)
    for path in checkpoint.companions:
        target = folder / path.relative_to(checkpoint.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def add_card(report: Report, folder: Path) -> list[FileEntry]:
    """Write the model card, the last file but the report, and list them all."""
    write_card(report, folder)
    return [file_entry(path, folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def deliver(report: Report, folder: Path, output: Path) -> None:
    """Add the report and move the folder, so that `output` is never seen incomplete."""
    (folder / REPORT).write_text(report.model_dump_json(indent=2) + "\n", encoding="utf-8")
    output.parent.mkdir(parents=True, exist_ok=True)
    # A move between file systems is a copy, so it ends beside the target and is renamed there.
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=f".{output.name}-") as beside:
        Path(shutil.move(folder, beside)).rename(output)
