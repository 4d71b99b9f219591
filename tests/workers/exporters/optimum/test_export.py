import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from optimum.exporters.onnx import onnx_export_from_model

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.optimum.export import export_model
from onnxkiln_workers.pipeline.runtime.progress import telling_steps
from tests.zoo import ZOO, build_model


def operators(graph):
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [node.op_type for node in graph.node] + [op for g in inner for op in operators(g)]


@pytest.mark.parametrize("name", ["bart", "llama"])
def test_inputs_outputs_and_size_are_those_of_optimums_export(name, tmp_path):
    task = ZOO[name].task
    ours = export_model(build_model(name), task, tmp_path / "ours")
    onnx_export_from_model(
        build_model(name), tmp_path / "theirs", task=f"{task}-with-past", do_validation=False
    )
    assert sorted((tmp_path / "ours").glob("*.onnx*")) == sorted(ours)
    for path in ours:
        mine, theirs = (onnx.load(tmp_path / side / path.name).graph for side in ("ours", "theirs"))
        assert list(mine.input) == list(theirs.input)
        assert list(mine.output) == list(theirs.output)
        weights = [sum(np.prod(t.dims) for t in graph.initializer) for graph in (mine, theirs)]
        assert weights[0] <= weights[1]
        onnx.checker.check_model(path)


@pytest.mark.parametrize(
    ("name", "settings"), [("bart", {}), ("t5", {}), ("mbart", {"decoder_attention_heads": 2})]
)
def test_several_new_tokens_on_a_cache_do_not_see_each_other_early(name, settings, tmp_path):
    model = build_model(name, **settings)
    _, decoder = export_model(model, "text2text-generation", tmp_path)
    source, target = torch.arange(10, 24).view(2, 7), torch.arange(40, 50).view(2, 5)
    with torch.no_grad():
        whole = model(input_ids=source, decoder_input_ids=target)
        cache = model(input_ids=source, decoder_input_ids=target[:, :2]).past_key_values
    cache = cache.to_legacy_cache() if hasattr(cache, "to_legacy_cache") else cache
    parts = ("decoder.key", "decoder.value", "encoder.key", "encoder.value")
    feed = {
        "input_ids": target[:, 2:],
        "encoder_attention_mask": torch.ones_like(source),
        "encoder_hidden_states": whole.encoder_last_hidden_state,
        "use_cache_branch": torch.tensor([True]),
    } | {
        f"past_key_values.{index}.{part}": tensor
        for index, layer in enumerate(cache)
        for part, tensor in zip(parts, layer, strict=True)
    }
    session = onnxruntime.InferenceSession(decoder)
    (logits,) = session.run(["logits"], {key: value.numpy() for key, value in feed.items()})
    np.testing.assert_allclose(logits, whole.logits[:, 2:], atol=1e-4)


def test_the_attention_is_the_one_that_the_model_was_loaded_with(tmp_path):
    def roots(attention):  # SDPA scales Q and K, each by the root of the scale.
        (path,) = export_model(
            build_model("bert", attention=attention), "feature-extraction", tmp_path
        )
        return operators(onnx.load(path).graph).count("Sqrt")

    assert roots("sdpa") > roots("eager") == 0


def test_the_model_is_left_as_it_came(tmp_path):
    model = build_model("bart", use_cache=False, num_beams=4)
    before = model.config.to_dict(), model.generation_config.to_dict()
    export_model(model, "text2text-generation", tmp_path)
    assert (model.config.to_dict(), model.generation_config.to_dict()) == before
    assert not any("forward" in vars(module) or module.training for module in model.modules())


def test_a_model_that_cannot_be_traced_fails_with_the_cause(tmp_path):
    model = build_model("bert")
    model.encoder.layer[0].output.dense = torch.nn.Linear(3, 3)
    with pytest.raises(KilnError, match="RuntimeError") as caught:
        export_model(model, "feature-extraction", tmp_path)
    assert caught.value.code == ErrorCode.EXPORT_FAILED
    assert list(tmp_path.iterdir()) == []


def test_optimum_never_loads_a_graph_with_its_weights(tmp_path, monkeypatch):
    """Each such load is one more copy of the model in memory."""
    load, sizes = onnx.load, []

    def measured(*args, **kwargs):
        sizes.append((proto := load(*args, **kwargs)).ByteSize())
        return proto

    monkeypatch.setattr(onnx, "load", measured)
    (path,) = export_model(build_model("bert", vocab_size=50_000), "feature-extraction", tmp_path)
    assert 0 < max(sizes) < path.stat().st_size / 10


def test_each_graph_is_a_step_of_its_own(tmp_path):
    steps = []
    with telling_steps(lambda event: steps.append(event.message)):
        export_model(build_model("bart"), "text2text-generation", tmp_path)
    assert steps[:3] == [f"tracing graph {number} of 3" for number in (1, 2, 3)]
    assert "merging the decoders" in steps
