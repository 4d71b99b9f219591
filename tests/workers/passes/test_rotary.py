import pytest
import torch

from tests.workers.passes import blocks as b
from tests.workers.passes.blocks import SIZE, project, split
from tests.workers.passes.graphs import nodes_of, rewrite


def angles(x, pairs):
    return torch.arange(x.shape[2]).float()[:, None] * torch.linspace(1, 0.1, pairs)


def halves(x, sign=None, second=1.0):
    half = x.shape[-1] // 2
    table = torch.cat([angles(x, int(half)), angles(x, int(half)) * second], -1)
    other = -x[..., half:] if sign is None else x[..., half:] * sign
    return x * table.cos() + torch.cat([other, x[..., :half]], -1) * table.sin()


def interleaved(x):
    table = angles(x, int(x.shape[-1]) // 2)[..., None].expand(-1, -1, 2).flatten(1)
    return table.sin() * torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) + table.cos() * x


def tiled(x):
    table, half = angles(x, SIZE // 2).repeat(1, 2), SIZE // 2
    return x * table.cos() + torch.cat([-x[..., half:], x[..., :half]], -1) * table.sin()


def pair_by_pair(x):
    table, (first, second) = angles(x, SIZE // 2), x.split(SIZE // 2, -1)
    cos, sin = table.cos(), table.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def stacked_pairs(x):
    table, first, second = angles(x, SIZE // 2), x[..., ::2], x[..., 1::2]
    cos, sin = table.cos(), table.sin()
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2)


def partly(rotate):
    return lambda x: torch.cat([rotate(x[..., :4]), x[..., 4:]], -1)


def run(rotate):
    return rewrite(b.export(lambda x, mask: b.merge(rotate(split(project(x, 0))))), b.FEEDS)


@pytest.mark.parametrize(
    ("rotate", "is_interleaved", "width"),
    [
        (halves, 0, SIZE),
        (lambda x: halves(x, sign=-1), 0, SIZE),
        (interleaved, 1, SIZE),
        (tiled, 0, SIZE),
        (pair_by_pair, 0, SIZE),
        (stacked_pairs, 1, SIZE),
        (partly(halves), 0, 4),
        (partly(interleaved), 1, 4),
    ],
)
def test_a_rotation_becomes_one_operator(rotate, is_interleaved, width):
    result, report = run(rotate)
    (node,) = nodes_of(result, "RotaryEmbedding")
    assert node.attributes["interleaved"].value == is_interleaved
    assert node.attributes["rotary_embedding_dim"].value == width
    assert not {"Neg", "Sub", "Split"} & report.operators_after.keys()


@pytest.mark.parametrize(
    "rotate",
    [lambda x: halves(x, sign=1), lambda x: halves(x, second=2.0)],
    ids=["no sign change", "the halves turn by different angles"],
)
def test_what_is_no_rotation_stays(rotate):
    assert "RotaryEmbedding" not in run(rotate)[1].operators_after
