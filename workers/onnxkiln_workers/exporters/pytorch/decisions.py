"""Where the model decides something in Python while it is traced, which freezes the answer."""

import ast
import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch


@dataclass
class Decisions:
    places: set[tuple[str, int]] = field(default_factory=set)  # files and lines
    # The numbers that a traced size was compared with there, or divided by.
    sizes: set[int] = field(default_factory=set)


@contextmanager
def recording_decisions() -> Iterator[Decisions]:
    """From the tracer's warnings. A test that only raises an error decides no result."""
    found = Decisions()

    def record(message: Any, category: type, filename: str, lineno: int, *_: Any) -> None:
        if category is not torch.jit.TracerWarning or "to a Python" not in str(message):
            return
        frame = inspect.currentframe()
        while frame and (frame.f_code.co_filename, frame.f_lineno) != (filename, lineno):
            frame = frame.f_back
        if frame and (condition := _condition(filename, lineno)):
            found.places.add((filename, lineno))
            values = (_value(node, frame) for node in _operands(condition))
            found.sizes |= {value for value in values if type(value) is int and value > 1}

    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.showwarning = record  # type: ignore[assignment]
        yield found


def configured_sizes(config: Any) -> set[int]:
    """Those that Optimum's patches hide from the tracer: where attention turns sparse."""
    if getattr(config, "attention_type", None) != "block_sparse":
        return set()
    return {(5 + 2 * config.num_random_blocks) * config.block_size}


@cache
def _condition(filename: str, line: int) -> ast.AST | None:
    around = [s for s in _statements(filename) if s.lineno <= line <= (s.end_lineno or 0)]
    if not around:
        return ast.Pass()  # Its source is not there to be read.
    statement = max(around, key=lambda each: each.lineno)
    if isinstance(statement, ast.If):
        only_raises = isinstance(statement.body[-1], ast.Raise) and not statement.orelse
        return None if only_raises else statement.test
    return None if isinstance(statement, ast.Assert) else statement


@cache
def _statements(filename: str) -> list[ast.stmt]:
    path = Path(filename)
    tree = ast.parse(path.read_bytes() if path.is_file() else "")
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _operands(condition: ast.AST) -> Iterator[ast.AST]:
    for node in ast.walk(condition):
        if isinstance(node, ast.Compare):
            yield from (node.left, *node.comparators)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod | ast.FloorDiv):
            yield node.right
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("min", "max"):
            yield from node.args


def _value(node: ast.AST, frame: FrameType) -> Any:
    """Of a number, a variable or an attribute. Nothing is called, as that would be traced."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id)
    if isinstance(node, ast.Attribute):
        owner = _value(node.value, frame)
        return None if torch.is_tensor(owner) else getattr(owner, node.attr, None)
    return node.value if isinstance(node, ast.Constant) else None


@dataclass
class Findings:
    """What tracing showed of a model."""

    weights: set[int] = field(default_factory=set)  # the addresses of those that reach a graph
    sizes: set[int] = field(default_factory=set)  # that it compares with a size, in Python
    notes: list[str] = field(default_factory=list)
