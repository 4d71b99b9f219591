"""transformers.js 3.8 and 4, and what they can load.

transformers_js.json is written from the library itself, by `make docs`.
"""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.contract.targets import minor_of
from onnxkiln_workers.targets.target import Target, cannot_work

VERSIONS = OLDEST, NEWEST = "3.8.1", "4.3.2"
RELEASE = "1.21"  # of onnxruntime, which 3.8 pins
TABLE = Path(__file__).with_suffix(".json")
# `AutoModel` takes a type that it does not know as one plain graph, which suits these tasks.
EMBEDDING_TASKS = ("feature-extraction", "zero-shot-image-classification")
_ENCODER_DECODER_TASKS = ("text2text-generation", "image-to-text")
# The library splits their caches into other tensors than transformers has.
_OWN_CACHES = ("deepseek_v4", "olmo_hybrid", "zaya")
WAY_OUT = "Ask for the target onnxruntime, whose graphs onnxruntime-node can run."


def transformers_js(base: Target, request: OptimizeRequest) -> Target:
    if request.provider != "cpu":
        raise cannot_work(
            "The target transformers.js is built and checked for a CPU, under Node or on "
            "WebAssembly. Ask for the provider cpu, or for the target onnxruntime."
        )
    if request.task:
        _require_pipeline(request.task)

    def admit(task: str, model_type: str) -> None:
        versions_for(task, model_type)
        if task in _ENCODER_DECODER_TASKS and (request.exporter == "traced" or request.outputs):
            raise cannot_work(
                "transformers.js needs a merged decoder, which the trace does not make. Leave out "
                "--exporter and --outputs (exporter and outputs in a request)."
            )

    release = min(RELEASE, base.release or RELEASE, key=minor_of)
    # In a browser the graph may run on a GPU.
    older = replace(base.down_to(release), attends_by_row=False, rescores_head=False)
    return replace(older, consumer="transformers.js", admit=admit)


def versions_for(task: str, model_type: str) -> tuple[str, ...]:
    """Those that load it. Raises if none does."""
    _require_pipeline(task)
    name = repr(model_type[:80])
    if task in EMBEDDING_TASKS:
        if versions_with("types with a head", model_type):
            raise cannot_work(
                f"transformers.js loads a {name} model only with its decoder or head, so not for "
                f"{task}. {WAY_OUT}"
            )
        return VERSIONS
    if model_type in _OWN_CACHES:
        raise cannot_work(f"transformers.js feeds {name} a cache of another form. {WAY_OUT}")
    if not (versions := versions_with(task, model_type)):
        raise cannot_work(
            f"transformers.js has no {task} model of the type {name}, up to version {NEWEST}. "
            f"{WAY_OUT}"
        )
    return versions


def versions_with(topic: str, name: str) -> tuple[str, ...]:
    """The table lists a name under the first version that has it."""
    since = (n for n, version in enumerate(VERSIONS) if name in _table()[topic][version].split())
    return VERSIONS[next(since, len(VERSIONS)) :]


def _require_pipeline(task: str) -> None:
    if task == "unknown":
        raise cannot_work(
            "transformers.js needs a model's task, its config.json and its tokenizer or processor, "
            f"and these graphs did not run as such a model. {WAY_OUT}"
        )
    if task not in (*EMBEDDING_TASKS, *_table()):
        raise cannot_work(f"The target transformers.js has no pipeline for {task}. {WAY_OUT}")


@cache
def _table() -> dict[str, dict[str, str]]:
    return json.loads(TABLE.read_text(encoding="utf-8"))
