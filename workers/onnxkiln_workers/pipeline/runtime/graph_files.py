"""Read and write one ONNX file, whatever its size. Imports no model library."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx_ir as ir

# Protobuf holds 2 GiB; the rest is room for the graph itself.
MAX_INLINE_BYTES = 2**31 - 2**26
# onnxruntime's shape inference reads small tensors, and cannot read them from another file.
MIN_EXTERNAL_BYTES = 1024
_GRAPH_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])


def load_graph(path: Path) -> ir.Model:
    """External weights stay on disk until something reads them."""
    return ir.load(path)


def data_file(path: Path) -> Path:
    """Where Optimum looks for a graph's external weights."""
    return path.with_name(f"{path.name}_data")


def link_or_copy(source: str, target: str) -> None:
    """onnxruntime refuses weights behind a symbolic link that leaves the graph's folder."""
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def save_graph(model: ir.Model, path: Path) -> None:
    """Write `path`, and past protobuf's limit its data file.

    `path` must not be the file that the model was loaded from.
    """
    _forget_origin(model)
    _inline_attributes(model)
    data = data_file(path)
    data.unlink(missing_ok=True)
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    # Loading declares these, so saving must, for a file to come out the same.
    for value in weights:
        if (tensor := value.const_value) is not None and not value.is_graph_input():
            value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
    if sum(w.const_value.nbytes for w in weights if w.const_value is not None) > MAX_INLINE_BYTES:
        ir.save(model, path, external_data=data.name, size_threshold_bytes=MIN_EXTERNAL_BYTES)
        return
    for weight in weights:
        if isinstance(weight.const_value, ir.ExternalTensor) and weight.graph is not model.graph:
            weight.const_value = _in_memory(weight.const_value)
    _save_inline(model, path)


@contextmanager
def change_in_place(path: Path) -> Iterator[onnx.ModelProto]:
    """For a small change to a finished graph. Its data file stays as it is."""
    yield (proto := onnx.load(path, load_external_data=False))
    path.write_bytes(proto.SerializeToString())


def _save_inline(model: ir.Model, path: Path) -> None:
    """A weight at a time: serialising a whole model holds its weights four times over."""
    weights = {value: value.const_value for value in model.graph.initializers.values()}
    for value in weights:
        value.const_value = ir.tensor([0])
    try:
        proto = ir.to_proto(model)
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString()
    proto.ClearField("graph")
    with path.open("wb") as file:
        # Protobuf reads messages that follow each other as one. The graph's length comes first.
        start = file.write(proto.SerializeToString() + _GRAPH_TAG + _length(0))
        size = file.write(graph)
        for value, tensor in weights.items():
            assert tensor is not None
            part = onnx.GraphProto()
            stored = _in_memory(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
            ir.serde.serialize_tensor_into(part.initializer.add(), stored)
            part.initializer[0].name = str(value.name)
            size += file.write(part.SerializeToString())
        file.seek(start - len(_length(0)))
        file.write(_length(size))


def _length(size: int) -> bytes:
    """As a varint of five bytes, whatever its value."""
    return bytes(size >> 7 * place & 0x7F | 0x80 * (place < 4) for place in range(5))


def _nodes(model: ir.Model) -> list[ir.Node]:
    in_functions = [node for body in model.functions.values() for node in body.all_nodes()]
    return [*model.graph.all_nodes(), *in_functions]


def _forget_origin(model: ir.Model) -> None:
    """Exporters write stack traces, with the paths of their machine, into these fields."""
    model.doc_string = None
    holders: list[ir.Graph | ir.Function | ir.Node]
    holders = [*model.graphs(), *model.functions.values(), *_nodes(model)]
    for holder in holders:
        holder.doc_string = None
        holder.metadata_props.clear()


def _inline_attributes(model: ir.Model) -> None:
    """A Constant's tensor may lie in the source's data file, which does not travel with us."""
    for node in _nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.value))


def _in_memory(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
    return ir.external_data.convert_tensors_from_external([tensor])[0]
