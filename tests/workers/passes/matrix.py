"""Send one zoo architecture through export, passes and verification.

`python -m tests.workers.passes.matrix docs/fusion.csv` writes the documented table, from each
architecture's first attention. An encoder-decoder has ten blocks: two in the encoder, and four in
each branch of the merged decoder. "bias" means that the graph's own mask goes into the operator.
"""

import csv
import sys
import tempfile
from pathlib import Path

from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from tests.bundles import Bundled
from tests.zoo import ZOO, build_model, build_preprocessor

HEADER = ["architecture", "kind", "attention", "blocks fused", "into", "masks", "also fused"]
ALSO = {"RotaryEmbedding": "rotary", "RMSNormalization": "RMS norm"}


def bundled(name, attention, folder):
    entry, model = ZOO[name], build_model(name, attention=attention)
    tokenizer, processor = build_preprocessor(name), None
    if entry.family in ("vision", "speech"):
        tokenizer, processor = getattr(tokenizer, "tokenizer", None), tokenizer
    export_model(model, entry.task, folder / "plain")
    return Bundled(TorchModel(model, entry.task, tokenizer, processor), folder / "plain")


def optimize(name, attention, folder):
    """The graphs' reports, and their parity with PyTorch."""
    model = bundled(name, attention, folder)
    return model.optimize(folder / "optimized"), model.verify(folder / "optimized")


def row(name, graphs):
    """The table's line for an architecture, from the reports of its default attention."""
    entry, blocks = ZOO[name], [block for graph in graphs for block in graph.attention]
    fused = [block for block in blocks if block.fused]
    return [
        name,
        entry.family,
        ", ".join(entry.attentions),
        f"{len(fused)} of {len(blocks)}",
        ", ".join(sorted({block.operator.rpartition(".")[2] for block in fused})),
        "; ".join(sorted({block.mask.replace("the graph's own, as a ", "") for block in fused})),
        ", ".join(word for op, word in ALSO.items() if op in graphs[0].operators_after),
    ]


def write_table(page):
    rows = []
    for name, entry in ZOO.items():
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row(name, optimize(name, entry.attentions[0], Path(folder))[0]))
    with page.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([HEADER, *rows])


if __name__ == "__main__":
    write_table(Path(sys.argv[1]))
