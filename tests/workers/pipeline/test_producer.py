"""The producer as a real process, and what crosses between it and the pipeline."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.orders import MESSAGE, Optimized, OptimizeOrder
from onnxkiln_workers.contract.progress import STAGES, Log, StageStarted
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.pipeline import producer
from tests.checkpoints import optimized
from tests.zoo import build_model, save_model

PIPELINE = (sys.executable, "-P", "-m", "onnxkiln_workers.pipeline")


def start(model, folder, **request):
    asked = OptimizeRequest(model_id=str(model), **request)
    order = OptimizeOrder(request=asked, output=folder / "out", scratch=folder / "work")
    process = psutil.Popen(PIPELINE, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process.stdin:
        process.stdin.write(order.model_dump_json().encode())
    return process


@pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's mapped libraries")
def test_pytorch_lives_only_in_a_producer_and_every_stage_counts_its_steps(tmp_path):
    model = save_model("gpt2", tmp_path / "gpt2")
    short = [{"name": "short", "lengths": [8]}]
    lax = {"top_token_agreement": 0, "kl_divergence": 9, "text_agreement": 0}
    steps, stage, producers = {}, None, {}
    with start(model, tmp_path, precision="int8", accuracy=lax, workloads=short) as process:
        for message in map(MESSAGE.validate_json, process.stdout):
            if isinstance(message, StageStarted) and (stage := message.stage) != "package":
                assert not any("libtorch" in part.path for part in process.memory_maps())
                producers[stage] = len(process.children())
            elif isinstance(message, Log) and message.step and message.step.total:
                steps.setdefault(stage, set()).add(message.step.name)

    assert isinstance(message, Optimized), message
    assert message.report.precision == "int8" and "torch" in message.report.versions
    assert (producers["export"], producers["optimize"], producers["benchmark"]) == (1, 0, 0)
    assert set(steps) == set(STAGES) - {"resolve", "package"}
    assert "case" in steps["verify"] and any("layer" in name for name in steps["verify"])


def test_the_pipeline_dies_of_what_killed_its_producer(tmp_path):
    """The worker tries a killed job again, and tells it by the pipeline's exit status."""
    with start(save_model("bert", tmp_path / "bert"), tmp_path) as process:
        next(line for line in process.stdout if b"loading the libraries" in line)
        process.children()[0].kill()
        assert not any(json.loads(line)["type"] == "failed" for line in process.stdout)
        assert process.wait() == -signal.SIGKILL
    assert list((tmp_path / "work").iterdir()) == []


def test_a_producers_refusal_keeps_its_code(tmp_path, producer_process, monkeypatch):
    monkeypatch.setattr(producer, "carry_out", producer_process)
    with pytest.raises(KilnError, match="takes at most") as caught:
        optimized(
            save_model("bert", tmp_path / "m"),
            tmp_path,
            workloads=[{"name": "a", "lengths": [5000]}],
        )
    assert caught.value.code == ErrorCode.INVALID_WORKLOAD


def test_a_near_miss_calls_the_producer_back_for_the_sources_noise(tmp_path):
    model = build_model("bert")
    # The norm takes this offset out again, but adding it has cost three digits.
    model.encoder.layer[0].output.dense.bias.data += 5000
    model.save_pretrained(tmp_path / "noisy")
    _, report = optimized(tmp_path / "noisy", tmp_path)
    assert report.dropped_passes == [] and "amplifies rounding" in " ".join(report.notes)
