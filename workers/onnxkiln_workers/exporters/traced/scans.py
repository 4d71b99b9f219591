"""Recurrences over time, each as onnxruntime's LinearAttention. transformers loops in Python.

    state  = exp(decay) * state + key x value       the delta rule corrects the value first
    output = query . state

The functions that begin with `scan_` take the arguments of those that they replace.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _LinearAttention(torch.autograd.Function):
    """Heads lie side by side in the last axis. The state is [batch, heads, key, value]."""

    @staticmethod
    def symbolic(graph: Any, heads: int, scale: float, *inputs: Any) -> Any:
        output, state = graph.op(
            "com.microsoft::LinearAttention",
            *inputs,
            q_num_heads_i=heads,
            kv_num_heads_i=heads,
            scale_f=scale,
            update_rule_s="gated_delta" if len(inputs) == 6 else "gated",
            outputs=2,
        )
        return output.setType(inputs[2].type()), state.setType(inputs[3].type())

    @staticmethod
    def forward(_: Any, heads: int, scale: float, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, state, decay, *beta = inputs
        query, key, value, decay = (x.unflatten(2, (heads, -1)) for x in (query, key, value, decay))
        outputs = []
        for step in range(int(query.shape[1])):
            state, new = state * decay[:, step, :, :, None].exp(), value[:, step]
            if beta:
                known = (state * key[:, step, :, :, None]).sum(2)
                new = (new - known) * beta[0][:, step, :, None]
            state = state + key[:, step, :, :, None] * new[:, :, None]
            outputs.append((state * query[:, step, :, :, None]).sum(2).flatten(1) * scale)
        return torch.stack(outputs, 1), state


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor | None,
    decay: Tensor,
    *beta: Tensor,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """On [batch, time, heads, width]. Query and key may have one head for a group of values."""
    heads, width = int(value.shape[2]), int(value.shape[3])
    if (group := heads // int(key.shape[2])) > 1:
        query, key = (x[:, :, :, None].expand(-1, -1, -1, group, -1) for x in (query, key))
    if state is None:
        state = value.new_zeros(value.shape[0], heads, int(key.shape[-1]), width)
    query, key, value, decay = (x.flatten(2) for x in (query, key, value, decay))
    output, state = _LinearAttention.apply(heads, scale, query, key, value, state, decay, *beta)
    return output.reshape(output.shape[0], output.shape[1], heads, width), state


def scan_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    return _scan(query, key, value, initial_state, g, beta, scale=int(key.shape[-1]) ** -0.5)


def scan_mamba2(
    module: Any, hidden_states: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **_: Any
) -> Tensor:
    batch, length = hidden_states.shape[:2]
    inputs = hidden_states.reshape(batch, length, module.num_heads, module.head_dim)
    key, query = (x.reshape(batch, length, module.n_groups, module.ssm_state_size) for x in (B, C))
    steps = functional.softplus(dt + module.dt_bias).clamp(*module.time_step_limit)
    decay = steps * -module.A_log.exp()
    output = _on_the_cache(module, cache, query, key, inputs * steps[..., None], decay)
    return (output + inputs * module.D[:, None]).flatten(2)


def scan_mamba(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Any,
    **_: Any,
) -> Tensor:
    """Every channel is a head of width 1."""
    inputs, steps = hidden_states.transpose(1, 2), time_step.transpose(1, 2)
    if module.dt_proj.bias is not None:
        steps = steps + module.dt_proj.bias
    steps = functional.softplus(steps)
    value, decay = (inputs * steps)[..., None], steps[..., None] * -module.A_log.exp()
    output = _on_the_cache(module, cache, C[:, :, None], B[:, :, None], value, decay)
    return (output.flatten(2) + inputs * module.D).transpose(1, 2) * functional.silu(gate)


def _on_the_cache(
    module: Any, cache: Any, query: Tensor, key: Tensor, value: Tensor, decay: Tensor
) -> Tensor:
    old = None if cache is None else cache.get_recurrent_state(module.layer_idx, state_idx=0)
    output, state = _scan(query, key, value, old, decay)
    if cache is not None:
        cache.update_recurrent_state(state, module.layer_idx)
    return output


# By the names that the functions have in every architecture that uses them.
SCANS = {
    "torch_chunk_gated_delta_rule": scan_delta_rule,
    "chunk_kimi_delta_attention": scan_delta_rule,
    "mamba2_scan_forward": scan_mamba2,
    "mamba_scan_forward": scan_mamba,
}
