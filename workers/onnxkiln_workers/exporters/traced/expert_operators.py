"""The two forms that experts take in a graph. Weights are [experts, outputs, inputs]."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.onnx._internal.torchscript_exporter import jit_utils

from onnxkiln_workers.exporters.traced.swiglu import SwiGLU

Projection = tuple[Tensor, Tensor | None]  # weights and bias
# The weight of an expert that was not chosen; its logarithm is finite.
_NO_WEIGHT = 1e-30


def swiglu_experts(
    swiglu: SwiGLU, rows: Tensor, experts: Tensor, weights: Tensor, up: Projection, down: Projection
) -> Tensor:
    """The sum over each row's `experts`, by `weights` that are not negative.

    MoE does its own routing, by top-k and softmax. From the weights' logarithms it finds the same
    experts, and their weights as shares of the sum.
    """
    spread = weights.new_zeros(weights.shape[0], int(up[0].shape[0]))
    logits = spread.scatter_add(1, experts, weights).clamp(min=_NO_WEIGHT).log()
    gate = swiglu.alpha, swiglu.beta, swiglu.limit
    mean = _MoE.apply(int(experts.shape[1]), *gate, rows, logits, *up, *down)
    return mean * weights.sum(1, keepdim=True)


@contextmanager
def _untraced() -> Iterator[None]:
    """The tracer would record each expert's operations, though the graph gets none of them."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)


class _MoE(torch.autograd.Function):
    @staticmethod
    def symbolic(graph: Any, k: int, alpha: float, beta: float, limit: float, *inputs: Any) -> Any:
        def absent() -> Any:
            value = graph.op("prim::Constant")
            return value.setType(torch._C.OptionalType.ofTensor())

        result = graph.op(
            "com.microsoft::MoE",
            *(absent() if value is None else value for value in inputs),
            k_i=k,
            normalize_routing_weights_i=1,
            activation_type_s="swiglu",
            swiglu_fusion_i=1,
            activation_alpha_f=alpha,
            activation_beta_f=beta,
            **({"swiglu_limit_f": limit} if math.isfinite(limit) else {}),
        )
        return result.setType(inputs[0].type())

    @staticmethod
    @_untraced()
    def forward(_: Any, k: int, alpha: float, beta: float, limit: float, *inputs: Any) -> Tensor:
        rows, logits, up, up_bias, down, down_bias = inputs
        best, chosen = logits.topk(k)
        shares, result = best.softmax(1), torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            x = _linear(rows[tokens], up, up_bias, expert)
            x = SwiGLU(alpha, beta, limit, is_interleaved=True)(x[:, 0::2], x[:, 1::2])
            x = _linear(x, down, down_bias, expert)
            result = result.index_add(0, tokens, x * shares[tokens, places, None])
        return result


def _linear(x: Tensor, weights: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return functional.linear(x, weights[expert], None if bias is None else bias[expert])


def grouped_product(
    rows: Tensor, weights: Tensor, experts: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """The rows from each start to its end, times that expert's matrix."""
    return _GroupedProduct.apply(int(weights.shape[1]), rows, weights, experts, starts, ends)


class _GroupedProduct(torch.autograd.Function):
    """A Loop. It collects its results in a sequence: a tensor would be copied in every round."""

    @staticmethod
    def symbolic(graph: Any, width: int, rows: Any, weights: Any, *groups: Any) -> Any:
        def constant(owner: Any, value: Any) -> Any:
            return owner.op("Constant", value_t=torch.as_tensor(value))

        experts, starts, ends = groups
        starts, ends = (graph.op("Unsqueeze", x, constant(graph, [1])) for x in (starts, ends))
        # With no rows there would be nothing to join.
        first = graph.op("SequenceConstruct", constant(graph, torch.zeros(0, width)))
        _, (body,), loop = jit_utils.add_op_with_blocks(
            graph, "Loop", graph.op("Size", experts), constant(graph, True), first, n_blocks=1
        )
        step, goes_on, results = (body.block.addInputToBlock() for _ in range(3))
        step.setType(torch._C.TensorType.create_from_tensor(torch.tensor(0)))
        goes_on.setType(torch._C.TensorType.create_from_tensor(torch.tensor(True)))
        results.setType(first.type())
        expert, start, end = (body.op("Gather", x, step) for x in (experts, starts, ends))
        own = body.op("Slice", rows, start, end, constant(body, [0]))
        product = body.op("Gemm", own, body.op("Gather", weights, expert), transB_i=1)
        body.block.registerOutput(body.op("Identity", goes_on))
        body.block.registerOutput(body.op("SequenceInsert", results, product))
        joined = graph.op("ConcatFromSequence", loop.output().setType(first.type()), axis_i=0)
        return joined.setType(rows.type().with_sizes([None, width]))

    @staticmethod
    @_untraced()
    def forward(_: Any, _width: int, rows: Tensor, weights: Tensor, *groups: Tensor) -> Tensor:
        spans = zip(*(each.tolist() for each in groups), strict=True)
        return torch.cat([_linear(rows[start:end], weights, None, n) for n, start, end in spans])
