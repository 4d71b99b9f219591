"""The modules here have the attributes that transformers 5 gives its experts."""

import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

from onnxkiln_workers.exporters.traced.experts import experts_in_the_graph
from onnxkiln_workers.exporters.traced.swiglu import SwiGLU, as_swiglu
from tests.workers.passes.graphs import nodes_of, normal, run, session

COUNT, HIDDEN, INNER = 6, 16, 8


def halves(activation):
    return lambda x: activation(x[..., :INNER]) * x[..., INNER:]


def clamped(x):
    gate, linear = x[..., ::2].clamp(max=2.5), x[..., 1::2].clamp(-2.5, 2.5)
    return (linear + 1) * gate * torch.sigmoid(1.702 * gate)


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (halves(functional.silu), SwiGLU(1, 0, math.inf, is_interleaved=False)),
        (clamped, SwiGLU(1.702, 1, 2.5, is_interleaved=True)),
        (halves(functional.gelu), None),
        (halves(functional.relu), None),
        (halves(lambda x: functional.silu(x).clamp(max=50)), None),
        (halves(lambda x: functional.silu(x) * torch.linspace(1, 2, INNER)), None),
    ],
)
def test_a_gate_is_known_by_its_numbers(gate, expected):
    assert as_swiglu(gate, 2 * INNER) == expected


def parameter(*shape, seed=0):
    return torch.nn.Parameter(torch.from_numpy(normal(*shape, seed=seed)) / 2)


class Experts(torch.nn.Module):
    def __init__(self, gate, has_gate=True, is_transposed=False, has_bias=False, has_norm=False):
        super().__init__()
        self.has_gate, self.is_transposed, self.has_bias = has_gate, is_transposed, has_bias
        self.has_post_expert_norm, self._apply_gate, self.act_fn = has_norm, gate, gate
        self.up = "gate_up_proj" if has_gate else "up_proj"
        sizes = {self.up: (INNER * (1 + has_gate), HIDDEN), "down_proj": (HIDDEN, INNER)}
        for name, size in sizes.items():
            setattr(self, name, parameter(COUNT, *size[:: -1 if is_transposed else 1]))
            setattr(self, f"{name}_bias", parameter(COUNT, size[0], seed=len(name)))

    def _apply_post_expert_norm(self, rows, experts):
        return rows / rows.norm(dim=-1, keepdim=True) * (experts[..., None] + 1)

    def forward(self, x, ids, weights):
        def project(rows, name):
            stack = getattr(self, name)[ids]
            rows = (rows[:, :, None] @ (stack if self.is_transposed else stack.mT))[:, :, 0]
            return rows + getattr(self, f"{name}_bias")[ids] * self.has_bias

        rows = project(self._apply_gate(project(x[:, None], self.up)), "down_proj")
        rows = self._apply_post_expert_norm(rows, ids) if self.has_post_expert_norm else rows
        return (rows * weights[..., None]).sum(1)


class MaskedExperts(torch.nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.gate_up_proj, self.act_fn = parameter(COUNT, HIDDEN, 2 * INNER), activation
        self.down_proj = parameter(COUNT, INNER, HIDDEN)

    def forward(self, x):
        inner = halves(self.act_fn)(x.view(COUNT, -1, HIDDEN) @ self.gate_up_proj)
        return (inner @ self.down_proj).view(-1, HIDDEN)


def check(module, feeds):
    """Trace on the first feed and compare on all; the numbers of MoE and Loop nodes."""
    file, inputs = io.BytesIO(), [tuple(map(torch.from_numpy, feed.values())) for feed in feeds]
    with experts_in_the_graph(module), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        eager = [module(*each) for each in inputs]
        torch.onnx.export(
            *(module, inputs[0], file),
            input_names=list(feeds[0]),
            dynamic_axes={name: {0: "tokens"} for name in feeds[0]},
            opset_version=18,
            dynamo=False,
        )
    loaded = session(model := onnx.load_from_string(file.getvalue()))
    for feed, given, answer in zip(feeds, inputs, eager, strict=True):
        expected = module(*given).detach().numpy()
        for found in (answer, *run(loaded, feed)):
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    # The weights are stored as the operators read them.
    assert not [n for n in nodes_of(model, "Transpose") if n.inputs[0].is_initializer()]
    return len(nodes_of(model, "MoE")), len(nodes_of(model, "Loop"))


def routing(tokens, lowest=0.0):
    """Some weights are zero, some sum to more than 1, and some tokens choose an expert twice."""
    ids = np.random.default_rng(tokens).integers(COUNT, size=(tokens, 2))
    return {"x": normal(tokens, HIDDEN), "ids": ids, "weights": normal(tokens, 2).clip(lowest)}


SILU, GELU, FUSED, LOOPS = halves(functional.silu), halves(functional.gelu), (1, 0), (0, 2)


@pytest.mark.parametrize(
    ("gate", "settings", "form"),
    [
        (SILU, {}, FUSED),
        (SILU, {"is_transposed": True, "has_bias": True}, FUSED),
        (SILU, {"has_norm": True}, FUSED),
        (clamped, {"is_transposed": True, "has_bias": True}, FUSED),
        (GELU, {}, LOOPS),
        (GELU, {"is_transposed": True, "has_bias": True, "has_norm": True}, LOOPS),
        (functional.relu, {"has_gate": False}, LOOPS),
    ],
)
def test_traced_experts_give_the_modules_answers(gate, settings, form):
    assert check(Experts(gate, **settings), [routing(n) for n in (3, 1, 40)]) == form


def test_a_router_may_give_negative_weights():
    assert check(Experts(SILU), [routing(n, lowest=-9) for n in (9, 1, 40)]) == FUSED


@pytest.mark.parametrize(
    ("activation", "form"), [(functional.silu, FUSED), (functional.gelu, LOOPS)]
)
def test_experts_that_are_given_zeros_skip_them(activation, form):
    def rows(tokens, least):
        return {"x": normal(COUNT * tokens, HIDDEN) * (normal(COUNT * tokens, 1) > least)}

    assert (
        check(MaskedExperts(activation), [rows(3, 0), rows(1, 0), rows(20, 1), rows(2, 9)]) == form
    )
