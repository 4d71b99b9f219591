"""The operators, opsets and types that the CUDA provider has kernels for.

`python -m tests.cuda.kernels` writes kernels.txt from the installed onnxruntime-gpu's own registry.
Listing that loads every provider of the package, so it needs a driver and TensorRT's libraries.
"""

from collections import defaultdict
from functools import cache
from pathlib import Path

import onnx

TABLE = Path(__file__).with_name("kernels.txt")
DOMAINS = {"": "", "com.microsoft": "com.microsoft."}
TYPES = {"bool", "float", "float16", "int8", "int32", "int64", "uint8"}
OLDEST_OPSET, OPEN_END = 11, 2**31 - 1


def types_on_cuda(kind, opset):
    """For each of the operator's type parameters, the types; None where there is no kernel."""
    is_standard = "." not in kind and onnx.defs.has(kind, opset)
    since = onnx.defs.get_schema(kind, opset).since_version if is_standard else 1
    for first, last, types in _table()[kind]:
        # A kernel without a last version does not cover the operator's later revisions.
        if first == since or (last and first <= since <= last):
            return types
    return None


@cache
def _table():
    table = defaultdict(list)
    for line in TABLE.read_text().splitlines()[1:]:
        kind, versions, *parameters = line.split()
        first, last = (int(number or 0) for number in versions.split("-"))
        pairs = (parameter.split("=") for parameter in parameters)
        table[kind].append((first, last, {name: set(types.split(",")) for name, types in pairs}))
    return table


def write_table():
    import onnxruntime
    from onnxruntime.capi._pybind_state import get_all_opkernel_def

    onnxruntime.preload_dlls()
    found = defaultdict(lambda: defaultdict(set))
    for kernel in get_all_opkernel_def():
        is_current = kernel.domain or kernel.version_range[1] >= OLDEST_OPSET
        if kernel.provider == "CUDAExecutionProvider" and kernel.domain in DOMAINS and is_current:
            entry = found[DOMAINS[kernel.domain] + kernel.op_name, *kernel.version_range]
            for name, types in kernel.type_constraints.items():
                entry[name] |= {each.removeprefix("tensor(")[:-1] for each in types} & TYPES
    lines = [f"# Written by kernels.py from onnxruntime-gpu {onnxruntime.__version__}"]
    for (kind, first, last), entry in sorted(found.items()):
        parameters = (f"{name}={','.join(sorted(types))}" for name, types in sorted(entry.items()))
        lines.append(" ".join([kind, f"{first}-{'' if last == OPEN_END else last}", *parameters]))
    TABLE.write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    write_table()
