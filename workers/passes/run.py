"""Run the chosen passes over one model, in their fixed order, and account for them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

import onnx_ir as ir

from workers.contract.graphs import GraphReport, PassName, PassReport
from workers.passes.options import Outcome, PassOptions

PASSES: dict[PassName, Callable[[ir.Model, PassOptions], Outcome]] = {}


def count_operators(model: ir.Model) -> dict[str, int]:
    """Nodes by operator, subgraphs and local functions included, the commonest first."""
    bodies = [model.graph, *model.functions.values()]
    return dict(Counter(node.op_type for body in bodies for node in body.all_nodes()).most_common())


def run_passes(
    model: ir.Model, names: Sequence[PassName], options: PassOptions, file: str
) -> GraphReport:
    """Rewrite `model` in place."""
    before = count_operators(model)
    passes, outcomes = [], []
    for name, rewrite in PASSES.items():
        if name in names:
            start = time.perf_counter()
            outcomes.append(rewrite(model, options))
            seconds = time.perf_counter() - start
            passes.append(PassReport(name=name, changes=+outcomes[-1].changes, seconds=seconds))
    after = count_operators(model)
    return GraphReport(
        file=file,
        nodes_before=sum(before.values()),
        nodes_after=sum(after.values()),
        operators_before=before,
        operators_after=after,
        opsets={domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        passes=passes,
        attention=[block for outcome in outcomes for block in outcome.attention],
        expands=[decision for outcome in outcomes for decision in outcome.expands],
    )
