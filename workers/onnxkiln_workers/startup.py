"""Start a process without the garbage collector going through its libraries again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def loading_libraries() -> Iterator[None]:
    """For a process's first imports. They make up to a million objects, nearly all of which live
    as long as it does, so no collection looks at them: not now, not later, and not at its exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
