"""Run the chosen passes over one model, in their fixed order, and account for them."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxkiln_workers.contract.graphs import (
    PASS_NAMES,
    AttentionBlock,
    ExpandDecision,
    GraphReport,
    PassName,
    PassReport,
)
from onnxkiln_workers.passes import releases
from onnxkiln_workers.passes.analysis import nodes
from onnxkiln_workers.passes.analysis.facts import sharing_facts
from onnxkiln_workers.passes.attention.candidates import already_fused
from onnxkiln_workers.passes.attention.fusion import fuse_attention, list_blocks
from onnxkiln_workers.passes.clean_up import clean_up
from onnxkiln_workers.passes.editing.shared_names import hide_shared_names
from onnxkiln_workers.passes.expand_removal import remove_expands
from onnxkiln_workers.passes.fit.attention import MULTI_HEAD, write_out_attention
from onnxkiln_workers.passes.fit.empty_constants import compute_empty_results
from onnxkiln_workers.passes.fit.limits import fit_opset
from onnxkiln_workers.passes.fit.recurrence import write_out_recurrences
from onnxkiln_workers.passes.options import Outcome, PassOptions
from onnxkiln_workers.passes.rms_norm import fuse_rms_norms
from onnxkiln_workers.passes.rotary import fuse_rotary_embeddings
from onnxkiln_workers.passes.tokens.packing import name_packed_sizes
from onnxkiln_workers.passes.tokens.padding import skip_padding
from onnxkiln_workers.passes.tokens.unread import skip_unread_tokens
from onnxkiln_workers.targets import Target, since

PASSES: dict[PassName, Callable[[ir.Model, PassOptions], Outcome]] = {
    "clean-up": clean_up,
    "rms-norm-fusion": fuse_rms_norms,
    "rotary-fusion": fuse_rotary_embeddings,
    "attention-fusion": fuse_attention,
    "expand-removal": remove_expands,
    "skip-unread-tokens": skip_unread_tokens,
    "skip-padding": skip_padding,
}
# One pass makes work for another, so they repeat until none has any; real graphs need three rounds.
MAX_ROUNDS = 6
# These run again once attention is written out, which broadcasts what the operator did not.
_TIDYING = ("clean-up", "expand-removal")

Place = tuple[str | None, str]  # a node's branch and name
OnPass = Callable[[PassName], object]


@dataclass
class _Account:
    reports: dict[PassName, PassReport]
    attention: dict[Place, AttentionBlock] = field(default_factory=dict)
    expands: list[ExpandDecision] = field(default_factory=list)


def count_operators(model: ir.Model) -> dict[str, int]:
    """Nodes by operator, subgraphs and local functions included, the commonest first."""
    functions = (each.graph for each in model.functions.values() if each.domain != releases.DOMAIN)
    found = (node for body in (model.graph, *functions) for node in body.all_nodes())
    return dict(Counter(n.op_type for n in found if n.domain != releases.DOMAIN).most_common())


def describe_result(model: ir.Model) -> dict[str, Any]:
    """The fields of a `GraphReport` that follow the graph when it changes."""
    after = count_operators(model)
    opsets = {domain or "ai.onnx": version for domain, version in model.opset_imports.items()}
    opsets.pop(releases.DOMAIN, None)
    return {"operators_after": after, "nodes_after": sum(after.values()), "opsets": opsets}


def run_passes(
    model: ir.Model,
    names: Sequence[PassName],
    options: PassOptions,
    file: str,
    on_pass: OnPass | None = None,
) -> GraphReport:
    """Rewrite `model` in place. `on_pass` is called before each pass, in every round."""
    before = count_operators(model)
    target = options.target
    if names or target.max_ir_version:
        _prepare(model)
    if target.max_ir_version:
        fit_opset(model, target)
    expands, fused = _expands(model), already_fused(model)
    with sharing_facts(model, options.caches):
        account = _Account({n: PassReport(name=n, changes={}, seconds=0) for n in PASS_NAMES})
        _to_fixed_point(model, names, options, on_pass, account)
        attention = list(account.attention.values())
        if "attention-fusion" not in names:
            attention = list_blocks(model, "The attention-fusion pass did not run.")
        attention = [*fused, *attention]
        if not target.has_own_operators:
            write_out_attention(model)
            _to_fixed_point(model, [n for n in names if n in _TIDYING], options, on_pass, account)
            attention = _written_out(attention, account.reports["attention-fusion"], target)
        reports = [report for name, report in account.reports.items() if name in names]
        if has_changed := any(report.changes for report in reports):
            hide_shared_names(model, options.caches)
    if has_changed and model.opset_imports.get("", 0) > target.max_opset and target.max_ir_version:
        fit_opset(model, target)  # What stood in the way may be gone.
    if not target.has_own_operators:
        compute_empty_results(model)
    if not target.has_own(since.LINEAR_ATTENTION):
        write_out_recurrences(model)
    if has_changed:
        _drop_annotations(model)
        if not target.has_slow_skip_norm:
            name_packed_sizes(model)
    return GraphReport(
        file=file,
        nodes_before=sum(before.values()),
        operators_before=before,
        **describe_result(model),
        passes=reports,
        attention=attention,
        expands=_account_for_expands(expands, _expands(model), account.expands),
    )


def _to_fixed_point(
    model: ir.Model,
    names: Sequence[PassName],
    options: PassOptions,
    on_pass: OnPass | None,
    account: _Account,
) -> None:
    reports, idle = [report for name, report in account.reports.items() if name in names], 0
    for report in reports * MAX_ROUNDS:
        if on_pass:
            on_pass(report.name)
        start = time.perf_counter()
        outcome = PASSES[report.name](model, options)
        report.seconds += time.perf_counter() - start
        report.changes = dict(Counter(report.changes) + outcome.changes)
        account.attention |= {(each.branch, each.name): each for each in outcome.attention}
        account.expands += outcome.expands
        idle = 0 if +outcome.changes else idle + 1
        if idle == len(reports):
            break


def _written_out(
    blocks: list[AttentionBlock], fusion: PassReport, target: Target
) -> list[AttentionBlock]:
    reason = (
        f"There is no attention operator in opset {target.max_opset}. It is written in the plain "
        "form, for the runtime to fuse."
    )
    if fusion.changes:
        fusion.changes = {"blocks written in the plain form": sum(fusion.changes.values())}
    plain = {"fused": False, "operator": None, "mask": None, "cache": None, "reason": reason}
    return [b.model_copy(update=plain) if b.operator == MULTI_HEAD else b for b in blocks]


def _prepare(model: ir.Model) -> None:
    """Inline local functions, and give every node and value a name of its own."""
    if model.functions:
        InlinePass()(model)
    NameFixPass()(model)
    # Before IR version 4, a new constant would have to be a graph input as well.
    model.ir_version = max(model.ir_version, 4)


def _expands(model: ir.Model) -> list[Place]:
    return [(at, nodes.label(n)) for n, at in nodes.located(model) if nodes.kind(n) == "Expand"]


def _account_for_expands(
    before: list[Place], after: list[Place], decisions: list[ExpandDecision]
) -> list[ExpandDecision]:
    """Those that stay, those that expand-removal removed, and the input's that went otherwise.

    A pass may add an Expand, and under the name of one that is gone.
    """
    removed = [each for each in decisions if each.removed]
    reasons = {(each.branch, each.name): each.reason for each in decisions if not each.removed}
    known = {*after, *((each.branch, each.name) for each in removed)}

    def decision(place: Place, is_removed: bool, reason: str) -> ExpandDecision:
        return ExpandDecision(branch=place[0], name=place[1], removed=is_removed, reason=reason)

    not_run = "The expand-removal pass did not run."
    unneeded = "Clean-up or fusion left nothing that needs it."
    return [
        *(decision(place, False, reasons.get(place, not_run)) for place in after),
        *removed,
        *(decision(place, True, unneeded) for place in before if place not in known),
    ]


def _drop_annotations(model: ir.Model) -> None:
    """Inner shapes may be stale or wrong. Only another domain's operator needs its own."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not node.domain and not value.is_graph_output():
                value.type = value.shape = None
