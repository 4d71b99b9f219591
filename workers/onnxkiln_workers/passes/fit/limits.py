"""Hold a graph to its target's limits: before the passes, and before it is saved."""

import onnx
import onnx_ir as ir

from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.editing import opset
from onnxkiln_workers.passes.fit.older_opset import goes_back, lower_opset
from onnxkiln_workers.passes.releases import bar_wrong_releases, remove_bar, right_from
from onnxkiln_workers.targets import Target

_MOST_NAMED = 5


class Unfit(Exception):
    """Why the target cannot run a graph, and the way out."""


def fit_opset(model: ir.Model, target: Target) -> None:
    facts = Facts(model)
    if facts.opset > target.max_opset:
        lower_opset(facts, target.max_opset)
    elif not target.has_own_operators and not opset.obstacle(facts, target, target.max_opset):
        opset.raise_to(facts, target.max_opset)


def seal(model: ir.Model, target: Target) -> None:
    """The last step before a graph is saved."""
    remove_bar(model)
    if target.max_ir_version is not None:
        used = {"", *(node.domain for node in model.graph.all_nodes())}
        for domain in model.opset_imports.keys() - used:
            del model.opset_imports[domain]
        imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
        least = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model.ir_version = max(min(model.ir_version, target.max_ir_version), least)
    if target.has_own_operators:  # Other runtimes would stumble over the bar.
        bar_wrong_releases(model)
    elif own := _own_operators(model):
        raise Unfit(
            f"It holds {_listed(own)}, which standard ONNX lacks. Give the graph from before "
            "it was optimized, or ask for the target onnxruntime."
        )
    if target.release and not target.has(needed := right_from(model)):
        newer = too_new(model, target.max_opset)
        cause = f", for {_listed(newer)} in opset {model.opset_imports['']}" if newer else ""
        raise Unfit(
            f"It needs onnxruntime 1.{needed}{cause}, and must run on {target.release}. Give the "
            "checkpoint or a graph from before it was optimized, or ask for a later release."
        )


def too_new(model: ir.Model, wanted: int) -> list[str]:
    """The operators that keep the model above this opset."""
    if model.opset_imports.get("", 1) <= wanted:
        return []
    facts, standard = Facts(model), (node for node in model.graph.all_nodes() if not node.domain)
    return sorted({node.op_type for node in standard if not goes_back(facts, node, wanted)})


def _own_operators(model: ir.Model) -> list[str]:
    found, opsets = model.graph.all_nodes(), model.opset_imports
    return sorted(
        {nodes.kind(n) for n in found if not onnx.defs.has(n.op_type, opsets[n.domain], n.domain)}
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (" and more" if len(names) > _MOST_NAMED else "")
