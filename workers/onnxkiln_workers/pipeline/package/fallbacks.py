"""The nodes that a GPU's session leaves to the CPU, each at the price of two copies."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir as ir

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.report import Fallback
from onnxkiln_workers.passes.analysis import dims, nodes
from onnxkiln_workers.passes.analysis.facts import Facts
from onnxkiln_workers.passes.analysis.table import MAX_SIZES
from onnxkiln_workers.pipeline.build import Build
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.sessions import CPU, open_session

# The session adds a few nodes of its own. Those of these kinds only carry sizes.
_SIZE_OPERATORS = nodes.RESHAPES | {"Cast", "Concat", "Gather", "Shape", "Slice"}


def cpu_fallbacks(build: Build, provider: Provider) -> list[Fallback]:
    """None where the CPU was asked for."""
    paths = [build.folder / graph.file for graph in build.graphs if provider != "cpu"]
    return [node for path in paths for node in computed_on_the_cpu(path, provider)]


def computed_on_the_cpu(path: Path, provider: Provider) -> list[Fallback]:
    """As the session itself placed them, in branches too.

    Arithmetic on sizes is left out: it is put on the CPU on purpose, where its results are needed.
    """
    facts = Facts(load_graph(path))
    computes = {}
    for graph, branch in nodes.scopes(facts.model.graph):
        for node in graph:
            # The session tells names alone, and the branches of a merged decoder repeat theirs.
            node.name = f"{branch}:{nodes.label(node)}" if branch else nodes.label(node)
            computes[node.name] = not all(holds_sizes(facts, value) for value in node.outputs)
    with TemporaryDirectory(dir=path.parent) as folder:
        save_graph(facts.model, named := Path(folder, path.name))
        del facts
        session = open_session(named, provider, record_placement=True)
        parts = session.get_provider_graph_assignment_info()
        placed = [(n.name, n.op_type) for p in parts if p.ep_name == CPU for n in p.get_nodes()]
    return [
        Fallback(file=path.name, node=name, operator=operator)
        for name, operator in placed
        if computes.get(name, operator not in _SIZE_OPERATORS)
    ]


def holds_sizes(facts: Facts, value: ir.Value) -> bool:
    """A handful of numbers at any input size; a scale derived from a size counts too."""
    shape, dtype = dims.static(facts.shape(value)), facts.dtype(value)
    if shape is None or dtype is None:
        return False
    count = dims.product(shape)
    return isinstance(count, int) and count <= (1 if dtype.is_floating_point() else MAX_SIZES)
