import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import Workload
from onnxkiln_workers.exporters.inputs.workloads import plan_workloads
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from tests.zoo import ZOO, build_model

PADDED = [128, 20, 35, 50, 64, 12, 90, 40]


def plan(name, requested=None, **overrides):
    return plan_workloads(TorchModel(build_model(name, **overrides), ZOO[name].task), requested)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert", [("single", [128], 0), ("padded-batch", PADDED, 0)]),
        ("gpt2", [("prefill", [128], 0), ("padded-batch", PADDED, 0), ("decode", [1], 128)]),
        ("bart", [("prefill", [128], 0), ("padded-batch", PADDED, 0), ("decode", [1], 32)]),
        ("vit", [("single", 1, 0), ("batch", 4, 0)]),
        ("whisper", [("prefill", 1, 0), ("decode", 1, 32)]),
    ],
)
def test_each_task_has_its_default_workloads(name, expected):
    assert [(w.name, w.lengths or w.batch_size, w.cache_length) for w in plan(name)] == expected


def test_defaults_are_clipped_to_the_models_limit():
    prefill, padded, decode = plan("gpt2", n_positions=48)
    assert prefill.lengths == [48]
    assert padded.lengths == [48, 20, 35, 48, 48, 12, 48, 40]
    assert decode.cache_length == 47


def test_a_request_may_use_the_whole_limit():
    requested = [Workload(name="full", lengths=[6], cache_length=250)]
    assert plan("gpt2", requested) == requested


@pytest.mark.parametrize(
    ("name", "fields", "advice"),
    [
        ("bert", {"lengths": [8, 257]}, "at most 256"),
        ("roberta", {"lengths": [257]}, "at most 256"),
        ("gpt2", {"lengths": [7], "cache_length": 250}, "257 tokens in a row with its cache"),
        ("whisper", {"batch_size": 1, "cache_length": 256}, "at most 256"),
        ("bert", {"lengths": [8], "cache_length": 4}, "no cache"),
        ("bert", {"batch_size": 2}, "give `lengths`"),
        ("vit", {"lengths": [8]}, "give `batch_size`"),
        ("t5", {"lengths": [131072] * 8}, "fewer or shorter rows"),
    ],
)
def test_a_workload_that_the_model_cannot_take_is_refused_by_name(name, fields, advice):
    with pytest.raises(KilnError) as caught:
        plan(name, [Workload(name="mine", **fields)])
    assert caught.value.code == ErrorCode.INVALID_WORKLOAD
    assert "'mine'" in caught.value.message
    assert advice in caught.value.message


def test_a_workload_must_fit_the_containers_memory_not_the_hosts():
    source, requested = (
        TorchModel(build_model("bert"), "feature-extraction"),
        [Workload(name="wide", lengths=[256] * 64)],
    )
    assert plan_workloads(source, requested, memory=10**9) == requested
    with pytest.raises(KilnError, match="fewer or shorter rows"):
        plan_workloads(source, requested, memory=10**8)
