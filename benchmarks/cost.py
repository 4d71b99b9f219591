"""The size of our fp32 artifacts, and what making one costs beside Optimum's export."""

import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import OURS, PLAIN
from benchmarks.table import Row
from benchmarks.workshop import Workshop


def size(workshop: Workshop, row: Row) -> float:
    """The graphs over the parameters' bytes."""
    import transformers

    model = getattr(transformers, row.model.auto_class).from_pretrained(row.model.hub_id)
    graphs = sum(path.stat().st_size for path in workshop.folder(OURS, row).glob("*.onnx*"))
    return graphs / sum(parameter.nbytes for parameter in model.parameters())


def of_exports(workshop: Workshop, row: Row) -> dict[str, dict[str, float]]:
    """Export once more on both sides: the kept builds may come from a busy machine."""
    with tempfile.TemporaryDirectory(dir=workshop.root) as scratch:
        sides = (PLAIN, replace(OURS, builder="ours_unchecked"))
        return {each.name: workshop.build_into(Path(scratch, "build"), each, row) for each in sides}
