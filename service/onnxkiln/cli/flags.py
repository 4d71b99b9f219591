"""The flags that stand for a request's fields.

Only their types are read here. The request judges them, so a mistake has the code that REST gives.
"""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="A Hub id, a Hub URL, a local folder or an .onnx file.")
]
Provider = Annotated[str, Option(metavar="cpu|cuda", help="Where the result will run.")]
MinOnnxruntime = Annotated[
    str | None,
    Option(metavar="1.20", help="The oldest onnxruntime on which the result must be right."),
]
Passes = Annotated[
    list[str] | None,
    Option(metavar="A,B", help="Run only these passes, such as attention-fusion,expand-removal."),
]
SkipPasses = Annotated[list[str] | None, Option(metavar="A,B", help="Run every pass but these.")]
Markdown = Annotated[
    Path | None,
    Option(metavar="FILE", readable=False, help="Also write the result there as Markdown."),
]
Json = Annotated[bool, Option("--json", help="Print the report, alone, on standard output.")]
Verbose = Annotated[bool, Option("--verbose", help="Also show what the libraries print.")]


def request_fields(
    task: Annotated[
        str | None, Option(metavar="T", help="Such as text-classification. Default: inferred.")
    ] = None,
    revision: Annotated[str | None, Option(metavar="R", help="A branch, tag or commit.")] = None,
    subfolder: Annotated[
        str | None, Option(metavar="DIR", help="Where in the repository or folder the model lies.")
    ] = None,
    onnx_file: Annotated[
        str | None, Option(metavar="PATH", help="The ONNX graph to take, where there are several.")
    ] = None,
    precision: Annotated[
        str,
        Option(
            metavar="P",
            help="The type of the weights: fp32, fp16, int8, int4, or auto for the fastest of "
            "them that passes the accuracy check.",
        ),
    ] = "fp32",
    samples: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="For calibration and the accuracy check: text, JSON Lines, CSV or TSV; a "
            "folder of images or audio; or an .npz of an ONNX graph's inputs. Labels or "
            "transcripts add scores. Default: a small built-in set.",
        ),
    ] = None,
    text_column: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The samples' column or JSON field; A,B for a pair; its number, from 1, in a "
            "table without a header. Default: found by its name.",
        ),
    ] = None,
    accuracy: Annotated[
        list[str] | None,
        Option(
            metavar="METRIC=BOUND",
            help="A bound of the accuracy check, such as mean_cosine=0.99 or, with labels, "
            "max_score_drop=0.01. May be repeated.",
        ),
    ] = None,
    logits: Annotated[
        str,
        Option(
            metavar="all|last", help="For text generation: every token's logits, or the last's."
        ),
    ] = "all",
    outputs: Annotated[
        str,
        Option(
            metavar="NAMES",
            show_default=False,
            help="Further outputs, with commas: hidden_states, attentions.",
        ),
    ] = "",
    exporter: Annotated[
        str | None,
        Option(metavar="optimum|traced", help="Default: Optimum where it can, and else a trace."),
    ] = None,
    trust_remote_code: Annotated[
        bool,
        Option(
            "--trust-remote-code",
            help="Run the repository's own code, where transformers has no class for the model.",
        ),
    ] = False,
    provider: Provider = "cpu",
    target: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Who loads the artifact: onnxruntime, onnx (standard operators alone), "
            "transformers.js or genai.",
        ),
    ] = "onnxruntime",
    min_onnxruntime: MinOnnxruntime = None,
    passes: Passes = None,
    skip_passes: SkipPasses = None,
    workload: Annotated[
        list[str] | None,
        Option(
            "--workload",
            metavar="JSON",
            help='A shape to benchmark, such as \'{"name": "pair", "lengths": [128, 20]}\'. '
            "May be repeated.",
        ),
    ] = None,
    no_benchmark: Annotated[bool, Option("--no-benchmark", help="Leave the timing out.")] = False,
    min_speedup: Annotated[
        float | None,
        Option(metavar="X", help="Gate: the least speed-up over the unoptimized graph."),
    ] = None,
    max_latency_ms: Annotated[
        float | None,
        Option(metavar="MS", help="Gate: the highest median latency, in milliseconds."),
    ] = None,
    max_first_token_ms: Annotated[
        float | None,
        Option(metavar="MS", help="Gate: the longest time to a generation's first token."),
    ] = None,
    min_tokens_per_second: Annotated[
        float | None,
        Option(metavar="N", help="Gate: the lowest rate of a generation, after its first token."),
    ] = None,
    max_size_bytes: Annotated[
        int | None, Option(metavar="N", help="Gate: the artifact's largest size.")
    ] = None,
    min_fused_share: Annotated[
        float | None,
        Option(metavar="0..1", help="Gate: the least share of attention blocks fused."),
    ] = None,
    gate_workload: Annotated[
        str | None,
        Option(metavar="NAME", help="The workload that speed gates judge. Default: all."),
    ] = None,
    fail_undecided: Annotated[
        bool,
        Option("--fail-undecided", help="Fail a speed gate that noise leaves undecided."),
    ] = False,
    publish: Annotated[
        str | None,
        Option(metavar="OWNER/NAME", help="Push the artifact to the Hub, once the gates pass."),
    ] = None,
) -> dict[str, Any]:
    """The flags that `optimize` and `submit` share. `samples` is still a path, as it was typed."""
    return {
        "task": task,
        "revision": revision,
        "subfolder": subfolder,
        "onnx_file": onnx_file,
        "precision": precision,
        "samples": samples,
        "text_column": text_column,
        "accuracy": _bounds(accuracy),
        "logits": logits,
        "outputs": [name.strip() for name in outputs.split(",") if name.strip()],
        "exporter": exporter,
        "trust_remote_code": trust_remote_code,
        "provider": provider,
        "target": target,
        "min_onnxruntime": min_onnxruntime,
        "publish": publish,
        "passes": pass_selection(passes, skip_passes),
        "workloads": _workloads(workload),
        "benchmark": not no_benchmark,
        "gates": gates(
            min_speedup=min_speedup,
            max_latency_ms=max_latency_ms,
            max_first_token_ms=max_first_token_ms,
            min_tokens_per_second=min_tokens_per_second,
            max_size_bytes=max_size_bytes,
            min_fused_share=min_fused_share,
            workload=gate_workload,
            fail_undecided=fail_undecided or None,
        ),
    }


def with_request_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the flags of `request_fields` in place of `fields`, which gets their result."""
    shared = inspect.signature(request_fields).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        fields = request_fields(**{name: given.pop(name) for name in shared})
        command(fields=fields, **given)

    parameters = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for own in inspect.signature(command).parameters.values()
        for parameter in (shared.values() if own.name == "fields" else [own])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def pass_selection(only: list[str] | None, skip: list[str] | None) -> dict[str, Any]:
    return {"only": _names(only), "skip": _names(skip)}


def gates(**limits: float | str | None) -> dict[str, Any] | None:
    return {name: value for name, value in limits.items() if value is not None} or None


def _bounds(texts: list[str] | None) -> dict[str, float] | None:
    bounds: dict[str, float] = {}
    for text in _names(texts) or ():
        name, _, number = text.partition("=")
        metric = name.strip().lower().replace("-", "_")
        if metric in bounds:
            raise BadParameter(f"{metric[:80]} has two bounds. Give one.", param_hint="--accuracy")
        try:
            bounds[metric] = float(number)
        except ValueError:
            raise BadParameter(
                f"{text[:80]!r} is not METRIC=BOUND. Write it as label_agreement=0.99.",
                param_hint="--accuracy",
            ) from None
    if texts and not bounds:
        raise BadParameter(
            "It is empty. Write it as label_agreement=0.99.", param_hint="--accuracy"
        )
    return bounds or None


def _workloads(texts: list[str] | None) -> list[Any] | None:
    if not texts:
        return None
    found: list[Any] = []
    for text in texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise BadParameter(
                f'{text[:80]!r} is not JSON. Write it as \'{{"name": "one", "lengths": [128]}}\'.',
                param_hint="--workload",
            ) from None
        found += value if isinstance(value, list) else [value]
    return found


def _names(texts: list[str] | None) -> list[str] | None:
    if not texts:
        return None
    return [name.strip() for name in ",".join(texts).split(",") if name.strip()]
