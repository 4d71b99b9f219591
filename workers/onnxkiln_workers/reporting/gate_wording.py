"""How a gate's result is told: its word, its figures, and all of a job's gates in one line."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln_workers.contract.digits import beside, shifted
from onnxkiln_workers.contract.gates import GateResult

NOUNS = {
    "min_speedup": "speed-up",
    "max_latency_ms": "median latency",
    "max_regression": "change in median latency",
    "max_first_token_ms": "time to the first token",
    "min_tokens_per_second": "rate of generation",
}


@dataclass(frozen=True)
class _Unit:
    suffix: str
    decimals: int
    shift: int = 0  # The power of ten that takes a figure into this unit.


_UNITS = {
    "min_speedup": _Unit("x", 2),
    "max_latency_ms": _Unit(" ms", 2),
    "max_regression": _Unit("%", 1, 2),
    "max_first_token_ms": _Unit(" ms", 1),
    "min_tokens_per_second": _Unit(" tokens/s", 1),
    "min_fused_share": _Unit("%", 1, 2),
}
_SIZES = (_Unit(" GB", 2, -9), _Unit(" MB", 1, -6), _Unit(" kB", 1, -3), _Unit(" B", 0))


def written(gate: str, limit: float, figure: float) -> str:
    """With enough digits to show on which side of the limit it lies."""
    if gate == "max_size_bytes":
        unit = next(unit for unit in _SIZES if shifted(max(figure, 1), unit.shift) >= 1)
    else:
        unit = _UNITS.get(gate, _Unit("", 3))  # A newer service may know more gates.
    number = beside(shifted(figure, unit.shift), shifted(limit, unit.shift), unit.decimals, "f")
    return f"{'+' if gate == 'max_regression' and figure >= 0 else ''}{number}{unit.suffix}"


def gate_figures(result: GateResult) -> tuple[str, str | None]:
    """The limit, and what was measured."""
    gate, limit, measured = result.gate, result.limit, result.measured
    return written(gate, limit, limit), None if measured is None else written(gate, limit, measured)


def outcome_of(result: GateResult) -> str:
    """The verdict, unless it is one that noise gave."""
    if not result.undecided:
        return result.verdict
    return "undecided" if result.verdict == "passed" else "failed as undecided"


def undecided_gates(results: Sequence[GateResult]) -> list[str]:
    return [result.gate for result in results if result.undecided]


def shortfall(results: Sequence[GateResult]) -> str:
    """What a job did with the gates that it did not clearly meet; empty if there are none."""
    undecided = ", ".join(undecided_gates(results))
    missed = ", ".join(each.gate for each in results if outcome_of(each) == "failed")
    clauses = (missed and f"missed {missed}", undecided and f"left {undecided} undecided")
    return " and ".join(filter(None, clauses))


def in_a_line(results: Sequence[GateResult]) -> str:
    """What matters most comes first, since a commit's status is cut short."""
    undecided = [result for result in results if result.undecided]
    missed = [each for each in results if each.verdict == "failed" and not each.undecided]
    if missed or undecided:
        groups = (("Missed", missed), ("Undecided:", undecided))
        named = (
            f"{word} {', '.join(each.gate for each in some)}." for word, some in groups if some
        )
        return " ".join([*named, (missed or undecided)[0].message])
    passed = sum(result.verdict == "passed" for result in results)
    skipped = f", {len(results) - passed} skipped" if passed < len(results) else ""
    return "Optimized and checked." + (f" Gates: {passed} passed{skipped}." if results else "")
