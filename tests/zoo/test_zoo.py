import pytest
import torch

from tests.checkpoints import optimized
from tests.zoo import ZOO, build_model, build_preprocessor, save_model

AVAILABLE = [name for name, entry in ZOO.items() if entry.available]


def test_a_model_is_the_same_each_time_it_is_built():
    first, second = build_model("wav2vec2").state_dict(), build_model("wav2vec2").state_dict()
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("name", [n for n in AVAILABLE if ZOO[n].family in ("encoder", "decoder")])
def test_attention_is_far_from_uniform_and_biases_are_not_zero(name):
    model = build_model(name, attention="eager")
    inputs = build_preprocessor(name)("The kiln was lit at dawn.", return_tensors="pt")
    with torch.no_grad():
        attentions = model(**inputs, output_attentions=True).attentions
    last_row = attentions[0][0, :, -1]
    assert last_row.amax(-1).mean() > 2.5 / last_row.shape[-1]
    assert all(p.any() for key, p in model.named_parameters() if key.endswith(".bias"))


@pytest.mark.wide
@pytest.mark.parametrize("name", AVAILABLE)
def test_every_model_goes_through_with_only_its_folder(name, tmp_path):
    _, report = optimized(save_model(name, tmp_path / name), tmp_path)
    assert report.source.task == ZOO[name].task
    assert report.dropped_passes == []
    assert sum(len(graph.attention) for graph in report.graphs) == ZOO[name].blocks
