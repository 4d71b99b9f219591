"""Small graphs of experts, in the two forms that a trace gives them."""

import onnx

from tests.workers.passes.graphs import normal, parse

COUNT = 16
_FUSED = """
    logits = MatMul(x, router)
    chosen, ids = TopK(logits, two)
    y = com.microsoft.MoE <k = 2, activation_type = "swiglu", swiglu_fusion = 1,
        normalize_routing_weights = 1, activation_alpha = 1.702, activation_beta = 1.0,
        swiglu_limit = 7.0> (x, given, up, up_bias, down, down_bias)
"""
_LOOP = """
    rows = Loop(rounds, "") <body = body (int64 n, bool c) => (bool d, float[t, ?] product) {
        d = Identity(c)
        matrix = Gather(up, n)
        product = Gemm <transB = 1> (x, matrix)
    }>
    y = ReduceSum <keepdims = 0> (rows, zero)
"""


def experts_graph(form, hidden=64, inner=32):
    """The router is only ranked. The routing is given, so that no rounding can change it."""
    further = ", float[t, 2] chosen" if form == "fused" else ""
    model = parse(
        f"(float[t, {hidden}] x, float[t, {COUNT}] given) => (float[t, ?] y{further})"
        "<int64[1] two = {2}, int64[1] zero = {0}, int64 rounds = {3}>"
        f"{{{_FUSED if form == 'fused' else _LOOP}}}"
    )
    weights = {"up": normal(COUNT, 2 * inner, hidden) / hidden**0.5}
    if form == "fused":
        weights |= {
            "down": normal(COUNT, hidden, inner, seed=1) / inner**0.5,
            "up_bias": normal(COUNT, 2 * inner, seed=2),
            "down_bias": normal(COUNT, hidden, seed=3),
            "router": normal(hidden, COUNT),
        }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def experts_feed(tokens, hidden=64):
    return {"x": normal(tokens, hidden), "given": normal(tokens, COUNT)}
