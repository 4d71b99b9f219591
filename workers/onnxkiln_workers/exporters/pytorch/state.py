"""Keep a PyTorch model as it was loaded, whatever a call does to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_REGISTERS = ("_modules", "_buffers", "_parameters")


@contextmanager
def unchanged(model: torch.nn.Module) -> Iterator[None]:
    """Undo what its modules assign to themselves.

    Swin keeps the window of the smallest image that it has seen, and BigBird gives up its sparse
    attention for good after one short text. A reference taken afterwards would share the
    export's fault.
    """
    saved = [
        (vars(module), dict(vars(module)), {name: dict(vars(module)[name]) for name in _REGISTERS})
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for attributes, values, registers in saved:
            attributes.clear()
            attributes.update(values)
            for name, entries in registers.items():
                attributes[name].clear()
                attributes[name].update(entries)
