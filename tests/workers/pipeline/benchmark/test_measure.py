import fcntl
import os
from pathlib import Path

import onnxruntime as ort
import pytest

from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.pipeline.benchmark import measure as stage
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from onnxkiln_workers.targets import CPU
from tests.bundles import Bundled
from tests.workers.pipeline.faults import edited, wrong_scale


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(stage, "MAX_SECONDS", 0.05)


def measure(source, baseline, optimized=None, requested=None):
    return Bundled(source, baseline).benchmark(optimized or baseline, requested)


@pytest.fixture
def last_feeds(monkeypatch):
    feeds, run = [], ort.InferenceSession.run

    def spy(session, outputs, feed):
        feeds.append(feed)
        return run(session, outputs, feed)

    monkeypatch.setattr(ort.InferenceSession, "run", spy)
    return feeds


@pytest.mark.parametrize(
    ("name", "task", "units"),
    [
        ("bert", None, ["tokens/s"] * 2),
        ("gpt2", None, ["tokens/s"] * 3),
        ("bart", None, ["tokens/s"] * 3),
        ("resnet", None, ["images/s"] * 2),
        ("wav2vec2", None, ["clips/s"] * 2),
        ("whisper", None, ["clips/s", "tokens/s"]),
        ("bert", "multiple-choice", ["inputs/s"] * 2),
    ],
)
def test_every_default_workload_is_measured_on_both_sides(plain_export, name, task, units):
    result = measure(*plain_export(name, task))
    assert [item.throughput_unit for item in result.workloads] == units
    assert result.threads == cpu_limit()
    for item in result.workloads:
        assert item.baseline.runs == item.optimized.runs >= 6
        assert 0 < item.speedup.low <= item.speedup.value <= item.speedup.high
        assert item.speedup.value == pytest.approx(
            item.baseline.p50_ms.value / item.optimized.p50_ms.value
        )


def test_each_side_has_its_own_size_and_node_count(plain_export, tmp_path):
    source, folder = plain_export("bert")
    result = measure(source, folder, edited(folder, tmp_path, wrong_scale(1.0)))
    assert result.baseline.size_bytes == (folder / "model.onnx").stat().st_size
    assert result.optimized.size_bytes == (tmp_path / "model.onnx").stat().st_size
    assert result.optimized.nodes == result.baseline.nodes + 2
    assert result.optimized.load_ms > 0


def test_a_padded_batch_is_timed_with_its_lengths(plain_export, last_feeds):
    measure(*plain_export("bert"), requested=[Workload(name="w", lengths=[9, 3, 5])])
    assert last_feeds[-1]["attention_mask"].sum(1).tolist() == [9, 3, 5]


@pytest.mark.parametrize(
    ("name", "cache"),
    [("gpt2", "past_key_values.0.key"), ("bart", "past_key_values.0.decoder.key")],
)
def test_decoding_is_timed_apart_from_its_prefill(plain_export, last_feeds, name, cache):
    measure(*plain_export(name), requested=[Workload(name="w", lengths=[2, 2], cache_length=40)])
    for feed in last_feeds[-6:]:
        assert feed["input_ids"].shape == (2, 2)
        assert feed[cache].shape[2] == 40


def test_no_heavy_work_can_start_while_it_measures(plain_export, monkeypatch):
    interleave, attempts = stage.interleave, []

    def spy(*arguments):
        lock = Path(os.environ["ONNXKILN_BENCHMARK_LOCK"])
        with lock.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        attempts.append(1)
        return interleave(*arguments)

    monkeypatch.setattr(stage, "interleave", spy)
    measure(*plain_export("bert"))
    assert attempts


@pytest.mark.parametrize(
    ("ratios", "is_suspect"),
    [([1.0, 1.0], False), ([0.5, 1.1, 1.0], False), ([0.8, 0.8, 0.8, 2.0], True)],
)
def test_one_good_round_of_each_workload_clears_a_build(
    plain_export, monkeypatch, ratios, is_suspect
):
    source, folder = plain_export("bert")
    bundled, seconds = Bundled(source, folder), [each for r in ratios for each in (r, 1.0)]
    bundled.benchmark(folder)
    monkeypatch.setattr(stage, "timeit", lambda run, number: seconds.pop(0))
    assert stage.may_be_slower(bundled.bundle, folder, CPU, print) == is_suspect
    assert not seconds
