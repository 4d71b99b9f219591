"""Experts in a form that can be traced, in which each reads only the tokens that chose it.

Those with a SwiGLU gate become onnxruntime's MoE, where the target has it. Any others become two
loops over the experts in use, with the module's own gate between them.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from onnxkiln_workers.exporters.traced.expert_operators import grouped_product, swiglu_experts
from onnxkiln_workers.exporters.traced.swiglu import SwiGLU, as_swiglu


@contextmanager
def experts_in_the_graph(model: torch.nn.Module, may_fuse: bool = True) -> Iterator[None]:
    with ExitStack() as patches:
        for module in model.modules():
            if (forward := _traceable_forward(module, may_fuse)) is not None:
                patches.enter_context(mock.patch.object(module, "forward", forward))
        yield


def _traceable_forward(module: Any, may_fuse: bool) -> Callable[..., Tensor] | None:
    if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
        gate = module._apply_gate if module.has_gate else module.act_fn
        up = "gate_up_proj" if module.has_gate else "up_proj"
        return _Experts.of(module, up, gate, module.is_transposed, may_fuse).routed
    stacks = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    is_stacked = all(isinstance(stack, Tensor) and stack.ndim == 3 for stack in stacks)
    if not is_stacked or not hasattr(module, "act_fn"):
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None

    def halves(x: Tensor) -> Tensor:
        gate, linear = x.chunk(2, -1)
        return module.act_fn(gate) * linear

    return _Experts.of(module, "gate_up_proj", halves, is_transposed=True, may_fuse=may_fuse).masked


@dataclass(frozen=True)
class _Experts:
    module: Any
    up: str  # the name of the first projection
    gate: Callable[[Tensor], Tensor]
    is_transposed: bool
    count: int
    swiglu: SwiGLU | None

    @classmethod
    def of(
        cls,
        module: Any,
        up: str,
        gate: Callable[[Tensor], Tensor],
        is_transposed: bool,
        may_fuse: bool,
    ) -> "_Experts":
        shape = getattr(module, up).shape
        # A gate with weights of its own has to read them in the graph.
        learns = any(name.startswith("act_fn.") for name, _ in module.named_parameters())
        is_plain = may_fuse and up == "gate_up_proj" and not learns
        swiglu = as_swiglu(gate, shape[2 if is_transposed else 1]) if is_plain else None
        return cls(module, up, gate, is_transposed, shape[0], swiglu)

    def routed(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts."""
        has_norm = self.module.has_post_expert_norm
        if self.swiglu and not has_norm and bool((top_k_weights >= 0).all()):
            return self._fused(self.swiglu, hidden_states, top_k_index, top_k_weights)
        k, width = int(top_k_index.shape[1]), int(hidden_states.shape[1])
        rows = hidden_states[:, None].expand(-1, k, -1).reshape(-1, width)
        rows = self._one_each(rows, experts := top_k_index.reshape(-1))
        if has_norm:
            rows = self.module._apply_post_expert_norm(rows, experts)
        return (rows.reshape(-1, k, int(rows.shape[1])) * top_k_weights[..., None]).sum(1)

    def masked(self, hidden_states: Tensor) -> Tensor:
        """All tokens come once for each expert, as zeros where it was not chosen. Those stay so."""
        places = torch.arange(hidden_states.shape[0])
        # The first row is always taken, so that there is one.
        places = ((hidden_states.abs().amax(1) > 0) | (places == 0)).nonzero()[:, 0]
        experts = torch.div(places * self.count, hidden_states.shape[0], rounding_mode="trunc")
        rows = self._one_each(hidden_states[places], experts)
        return hidden_states.scatter(0, places[:, None].expand_as(rows), rows)

    def _one_each(self, rows: Tensor, experts: Tensor) -> Tensor:
        if self.swiglu:
            return self._fused(self.swiglu, rows, experts[:, None], torch.ones_like(rows[:, :1]))
        in_order, order = experts.sort()
        sizes = (experts[:, None] == torch.arange(self.count)).long().sum(0)
        used = sizes.nonzero()[:, 0]
        ends = sizes.cumsum(0)[used]
        groups = used, ends - sizes[used], ends

        def project(x: Tensor, name: str) -> Tensor:
            weights, bias = self._projection(name)
            x = grouped_product(x, weights, *groups)
            return x if bias is None else x + bias[in_order]

        results = project(self.gate(project(rows[order], self.up)), "down_proj")
        return results[order.argsort()]

    def _fused(self, swiglu: SwiGLU, rows: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        up, bias = self._projection(self.up)
        first = swiglu.interleaved(up), None if bias is None else swiglu.interleaved(bias)
        return swiglu_experts(swiglu, rows, experts, weights, first, self._projection("down_proj"))

    def _projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        """Weights as [experts, outputs, inputs], and their bias."""
        weights, has_bias = getattr(self.module, name), getattr(self.module, "has_bias", False)
        bias = getattr(self.module, f"{name}_bias") if has_bias else None
        return weights.transpose(1, 2) if self.is_transposed else weights, bias
