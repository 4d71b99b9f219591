import pytest

from onnxkiln.library.failures import missed_gates
from onnxkiln_workers.contract.gates import GateResult, Gates, verdict_of
from onnxkiln_workers.contract.measurements import Parity, ParityCase
from onnxkiln_workers.contract.validation import InvalidInput, validate
from onnxkiln_workers.reporting.gate_wording import gate_figures, in_a_line
from onnxkiln_workers.reporting.gates import Baseline, judge
from onnxkiln_workers.reporting.markdown import render
from onnxkiln_workers.reporting.summary import parity_lines, summarize
from tests.service.scripted.scripted_figures import benchmark, generation, report

NOISY = report(benchmark=benchmark(slow=(6, 0.1), noisy=(5, 3)))
NOISY.benchmark.generation = generation()
EARLIER = Baseline("1", "c" * 40, report(benchmark=benchmark(noisy=(5, 0.1))))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "limit",
    [
        {"min_speedup": 1.5},
        {"max_latency_ms": 7},
        {"max_regression": 0.1},
        {"max_first_token_ms": 41},
        {"min_tokens_per_second": 49},
    ],
)
def test_an_undecided_gate_says_so_everywhere_and_fails_on_request(limit, strict):
    """`slow` has the worse median and meets each limit for sure; it must not hide `noisy`."""
    results, [gate] = judge(Gates(**limit, fail_undecided=strict), NOISY, EARLIER), limit
    word = "failed as undecided" if strict else "undecided"
    assert (results[0].undecided, verdict_of(results)) == (True, "failed" if strict else "passed")
    assert f"{gate} {word}." in summarize(None, None, results)
    assert f"| **{word}** |" in render("a/b", NOISY, results, None)
    assert in_a_line(results).startswith(f"Undecided: {gate}. The ")


def test_a_status_names_both_the_missed_and_the_undecided():
    results = judge(Gates(min_speedup=1.5, max_size_bytes=1), NOISY)
    assert in_a_line(results).startswith("Missed max_size_bytes. Undecided: min_speedup. The art")
    assert render("a/b", NOISY, results[:1], None).startswith(
        "### onnxkiln passed with 1 undecided gate: "
    )


def test_a_decided_gate_is_untouched_by_the_option():
    [result] = judge(Gates(min_speedup=1, fail_undecided=True), NOISY)
    assert (result.verdict, result.undecided) == ("passed", False)


def test_the_option_needs_a_speed_gate_and_is_not_sent_unless_set():
    assert "fail_undecided" not in Gates(min_speedup=1).model_dump()
    with pytest.raises(InvalidInput, match="no gate judges speed"):
        validate(Gates, {"max_size_bytes": 1, "fail_undecided": True})


def test_a_result_stored_before_the_field_existed_is_undecided_too():
    stored = {"gate": "min_speedup", "verdict": "passed", "limit": 5, "message": ""}
    assert GateResult(**stored, low=0.05, high=19).undecided
    assert not GateResult(**stored, low=5, high=19).undecided


def test_a_regression_of_exactly_the_limit_passes_and_reads_so():
    then, now = (report(benchmark=benchmark(single=(ms, 0))) for ms in (100, 105))
    [result] = judge(Gates(max_regression=0.05), now, Baseline("1", "c" * 40, then))
    assert (result.verdict, result.undecided) == ("passed", False)
    assert "is +5.0% (+5.0% to +5.0%); the most allowed is +5.0%." in result.message


def test_a_gate_that_failed_as_undecided_is_not_called_missed():
    results = judge(Gates(min_speedup=1.5, max_size_bytes=1, fail_undecided=True), NOISY)
    assert missed_gates(results[:1]).message.startswith("Noise left a gate undecided. min_speedup")
    assert missed_gates(results).message.startswith("The artifact missed a gate.")


def test_a_baseline_that_no_measurement_could_beat_is_named():
    wide = Baseline("1", "c" * 40, NOISY)
    [result] = judge(Gates(max_regression=0.1), EARLIER.report, wide)
    assert result.undecided and "The baseline's own interval is too wide" in result.message


@pytest.mark.parametrize(
    ("gate", "limit", "measured", "shown"),
    [
        ("max_size_bytes", 91_000_000, 91_012_345, ("91.0 MB", "91.01 MB")),
        ("max_size_bytes", 91_040_000, 91_040_001, ("91.04 MB", "91.040001 MB")),
        ("max_size_bytes", 1_000_000_000, 999_999_000, ("1.00 GB", "999.999 MB")),
        ("max_size_bytes", 500, 0, ("500 B", "0 B")),
        ("min_speedup", 1.2, 1.1996, ("1.20x", "1.1996x")),
        ("max_latency_ms", 0.004, 0.0041, ("0.004 ms", "0.0041 ms")),
        ("max_regression", 0.07, 0.07004, ("+7.0%", "+7.004%")),
        ("min_fused_share", 0.667, 2 / 3, ("66.7%", "66.67%")),
        ("min_fused_share", 1, 1, ("100.0%", "100.0%")),
        ("min_tokens_per_second", 30, 29.99, ("30.0 tokens/s", "29.99 tokens/s")),
    ],
)
def test_rounding_keeps_a_figure_on_its_side_of_the_limit(gate, limit, measured, shown):
    result = GateResult(gate=gate, verdict="failed", limit=limit, measured=measured, message="")
    assert gate_figures(result) == shown


def test_a_parity_error_just_over_its_bound_reads_so():
    case = ParityCase(name="one", output="logits", error=1.54e-4, bound=1.51e-4, passed=False)
    parity = Parity.of([case])
    assert "off by 1.54e-4 of its scale, where 1.51e-4 is allowed" in parity.failure
    assert list(parity_lines(parity))[-1][1].endswith("1.54e-4 > 1.51e-4")


def test_the_two_sizes_are_told_apart():
    text = summarize(NOISY, None, judge(Gates(max_size_bytes=950), NOISY))
    assert "2.0 kB -> 900 B in graphs; 1.0 kB in all files" in text
    assert "The graphs are 900 B of that, and other files 100 B." in text
