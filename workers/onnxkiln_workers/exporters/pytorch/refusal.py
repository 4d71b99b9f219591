"""Tell the source's own refusal of an input from a fault in the code around it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from traceback import walk_tb

from onnxkiln_workers.contract.errors import one_line

_OURS = ("onnxkiln", "optimum")
_CALLER = "torch.nn.modules.module"
_ENTRIES = ("forward", "generate")


@contextmanager
def if_pytorch_takes(what: str, notes: list[str]) -> Iterator[None]:
    """Leave `what` out, with a note, if the model refuses it. Any other error goes on."""
    try:
        yield
    except Exception as error:
        if not is_refusal(error):
            raise
        notes.append(
            f"The {what} was left out, because the PyTorch model does not take it "
            f"({one_line(error)})."
        )


def is_refusal(error: Exception) -> bool:
    """Whether it arose inside the model, and not in a call that we or Optimum made wrongly."""
    if isinstance(error, MemoryError | OSError) or "can't allocate memory" in str(error):
        return False
    places = [
        (str(frame.f_globals.get("__name__")), frame.f_code.co_name)
        for frame, _ in walk_tb(error.__traceback__)
    ]
    inner = list(takewhile(lambda place: not place[0].startswith(_OURS), reversed(places)))
    if isinstance(error, TypeError):  # It is the model's only if the arguments were accepted.
        inner = [place for place in inner if place[0] != _CALLER]
    return any(
        module == _CALLER or (module.startswith("transformers.") and name in _ENTRIES)
        for module, name in inner
    )
