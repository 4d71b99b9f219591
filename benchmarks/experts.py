"""onnxruntime's MoE against a branch for each expert: `python -m benchmarks.experts`."""

import time
from functools import partial

import numpy as np
import onnx

from onnxkiln_workers.pipeline.benchmark.timing import interleave, speedup_of
from onnxkiln_workers.pipeline.runtime.sessions import open_session

LAYERS, EXPERTS, CHOSEN, WIDTH, INNER = 24, 128, 8, 128, 64
_HEAD = f"""<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
layers (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS})
<int64[1] k = {{{CHOSEN}}}, int64[1] last = {{1}}, int64 zero = {{0}}, int64 one = {{1}}>"""
_FUSED = f"""sum@ = com.microsoft.MoE<k = {CHOSEN}, normalize_routing_weights = 1,
activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.0, activation_beta = 0.0>
(x@, logits@, up@, , down@)  next@ = Add(x@, sum@)"""
_ROUTE = "best@, chosen@ = TopK(logits@, k)  shares@ = Softmax(best@)  y@_0 = Identity(x@)"
_BRANCH = """id# = Constant<value_int = $>()  hit# = Equal(chosen@, id#)  at# = NonZero(hit#)
count# = Size(at#)  used# = Greater(count#, zero)
after# = If(used#) <then_branch = used () => (float[?, ?] out#) {
    rows# = Gather(at#, zero)  places# = Transpose(at#)  own# = Gather(x@, rows#)
    g# = MatMul(own#, gate#)  l# = MatMul(own#, linear#)  s# = Sigmoid(g#)  a# = Mul(g#, s#)
    h# = Mul(a#, l#)  d# = MatMul(h#, down#)  w# = GatherND(shares@, places#)
    ws# = Unsqueeze(w#, last)  dw# = Mul(d#, ws#)  to# = Unsqueeze(rows#, last)
    out# = ScatterND<reduction = "add">(y#, to#, dw#)
}, else_branch = idle () => (float[?, ?] same#) { same# = Identity(y#) }>"""


def graph(is_fused: bool) -> bytes:
    """Both forms have the same weights. In the text, @ is a layer and # an expert of it."""
    random, weights, lines = np.random.default_rng(0), {}, []
    for n in range(LAYERS):
        up = random.standard_normal((EXPERTS, 2 * INNER, WIDTH), np.float32) / WIDTH**0.5
        down = random.standard_normal((EXPERTS, WIDTH, INNER), np.float32) / INNER
        weights[f"router{n}"] = random.standard_normal((WIDTH, EXPERTS), np.float32) / WIDTH**0.5
        text = "logits@ = MatMul(x@, router@)\n" + (_FUSED if is_fused else _ROUTE)
        weights |= {f"up{n}": up, f"down{n}": down} if is_fused else {}
        for e in range(0 if is_fused else EXPERTS):
            parts = {"gate": up[e, 0::2].T, "linear": up[e, 1::2].T, "down": down[e].T}
            weights |= {f"{name}{n}_{e}": part for name, part in parts.items()}
            after = f"y@_{e + 1}" if e + 1 < EXPERTS else "next@"
            text += "\n" + _BRANCH.replace("after#", after).replace("#", "@_$").replace("$", str(e))
        lines.append(text.replace("next@", f"x{n + 1}").replace("@", str(n)))
    model = onnx.parser.parse_model(f"{_HEAD} {{ {' '.join(lines)} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model.SerializeToString()


def main() -> None:
    sessions = []
    for name, model in (("branches", graph(False)), ("MoE", graph(True))):
        start = time.perf_counter()
        sessions.append(open_session(model))
        print(f"{name}: loaded in {time.perf_counter() - start:.1f} s", flush=True)
    for tokens in (1, 128):
        feed = {"x0": np.random.default_rng(0).standard_normal((tokens, WIDTH), np.float32)}
        calls = [partial(session.run, None, feed) for session in sessions]
        np.testing.assert_allclose(calls[0]()[0][0], calls[1]()[0][0], atol=1e-3)
        print(f"{tokens} tokens: MoE at {speedup_of([interleave(*calls, 4)]).value:.1f}x")


if __name__ == "__main__":
    main()
