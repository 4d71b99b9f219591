"""The nodes that a GPU's session leaves to the CPU, each at the price of two copies."""

from pathlib import Path

import onnx_ir as ir

from workers.contract.graphs import Provider
from workers.contract.report import Fallback
from workers.passes.analysis import dims, nodes
from workers.passes.analysis.facts import MAX_SIZES, Facts
from workers.pipeline.checks.exported_model import graph_files
from workers.pipeline.graph_files import load_graph
from workers.pipeline.sessions import CPU, open_session

# The session adds a few nodes of its own. Those of these kinds only carry sizes.
_SIZE_OPERATORS = nodes.RESHAPES | {"Cast", "Concat", "Gather", "Shape", "Slice"}


def cpu_fallbacks(folder: Path, provider: Provider) -> list[Fallback]:
    """Over the graphs of a folder in Optimum's layout; none where the CPU was asked for."""
    if provider == "cpu":
        return []
    return [node for path in graph_files(folder) for node in computed_on_the_cpu(path, provider)]


def computed_on_the_cpu(path: Path, provider: Provider) -> list[Fallback]:
    """As the session itself placed them, in branches too.

    Arithmetic on sizes is left out: it is put on the CPU on purpose, where its results are needed.
    """
    session = open_session(path, provider, record_placement=True)
    placed = [
        (node.name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == CPU
        for node in part.get_nodes()
    ]
    del session
    facts = Facts(load_graph(path))
    computes = {
        node.name: not all(_holds_sizes(facts, value) for value in node.outputs)
        for node in facts.model.graph.all_nodes()
        if node.name
    }
    return [
        Fallback(file=path.name, node=name, operator=operator)
        for name, operator in placed
        if computes.get(name, operator not in _SIZE_OPERATORS)
    ]


def _holds_sizes(facts: Facts, value: ir.Value) -> bool:
    """A handful of numbers at any input size; a scale derived from a size counts too."""
    shape, dtype = dims.static(facts.shape(value)), facts.dtype(value)
    if shape is None or dtype is None:
        return False
    count = dims.product(shape)
    return isinstance(count, int) and count <= (1 if dtype.is_floating_point() else MAX_SIZES)
