"""What an artifact gave up for its target, read off its report."""

from collections.abc import Iterator

from onnxkiln_workers.contract.report import Report
from onnxkiln_workers.reporting.captions import plural
from onnxkiln_workers.targets import Target, since


def costs_of(report: Report, target: Target) -> Iterator[str]:
    blocks = [block for graph in report.graphs for block in graph.attention]
    is_limited = not target.has_own_operators or not target.has(since.CAP_BEFORE_MASK)
    marks = target.name, f"opset {target.max_opset}"
    left = [b.reason for b in blocks if not b.fused and any(m in (b.reason or "") for m in marks)]
    if left and is_limited:
        yield f"{plural(len(left), 'attention block')} left unfused. {left[0]}"
    older = [block for block in blocks if "MultiHeadAttention" in (block.operator or "")]
    if target.takes_older_forms and any(block.kv_heads != block.num_heads for block in older):
        yield (
            "Grouped keys run in MultiHeadAttention, with the causal mask as a bias. It computes "
            "the hidden scores too, which slows a long prompt."
        )
    if not target.has(since.SHARED_BIAS) and any("bias" in (block.mask or "") for block in older):
        yield f"The attention mask is copied for each head: {target.name} misreads a shared one."
    before = {name for graph in report.graphs for name in graph.operators_before}
    if "LinearAttention" in before and not target.has_own(since.LINEAR_ATTENTION):
        yield "Recurrences run one token at a time in a Scan, which is slower on a prompt."
    has_experts = report.source.exporter == "traced" and before >= {"Loop", "ConcatFromSequence"}
    if has_experts and not target.has_own(since.EXPERTS):
        yield f"Experts run in a Loop: {target.name} cannot have the faster MoE operator."
    precisions = {layer.precision for layer in report.layers}
    if not target.has_own_operators and "int8" in precisions:
        yield (
            "int8 is in QDQ form. Activations have one fixed scale for all tokens, so more layers "
            "may stay in fp32; a decoder's steps have int8 weights alone."
        )
    elif "int8" in precisions and not target.has(since.BLOCKS_OF_8_BITS) and _decodes(report):
        yield (
            f"{target.name} has no 8-bit MatMulNBits, so int8 layers have one scale for each "
            "output, which is less exact."
        )


def _decodes(report: Report) -> bool:
    blocks = (block for graph in report.graphs for block in graph.attention)
    return report.precision == "int4" or any(block.cache == "appended" for block in blocks)
