"""Run a finished folder in transformers.js, and compare what it gives with what the source gave."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.exporters.inputs.snippets import SNIPPET
from onnxkiln_workers.pipeline.consumers.transformers_js import node
from onnxkiln_workers.pipeline.consumers.transformers_js.model import Model
from onnxkiln_workers.pipeline.consumers.transformers_js.probes import Probe
from onnxkiln_workers.pipeline.runtime.libraries import NotInstalled

_SCRIPT = Path(__file__).with_suffix(".mjs")
# The largest error that each output may have.
Bounds = dict[str, float]
# What is asked of the tokenizer: a name, the question, and whether an answer is the source's.
_Question = tuple[str, dict[str, Any], Callable[[Any], bool]]


def check_in(
    version: str, folder: Path, model: Model, snippet: str, probes: Sequence[Probe], bounds: Bounds
) -> list[ParityCase]:
    """Raises NotInstalled where that version cannot be had, or does not start."""
    library, questions = node.installed(version), list(_questions(model))
    with TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch)
        files = (work / f"input-{number}" for number in count())
        order = {"texts": [q[1] for q in questions], "cases": [_order(p, files) for p in probes]}
        (work / "order.json").write_text(json.dumps(order))
        (work / "snippet.mjs").write_text(f"{snippet}export {{ pipe }};\n", encoding="utf-8")
        done = node.run_script(Path(shutil.copy(_SCRIPT, work)), library, folder)

        def plainly(said: str) -> str:
            for path in (folder, work, library):
                said = said.replace(str(path), ".")
            return " ".join(said.split())[:300].rstrip(".")

        result = {"snippet": f"node ended with the status {done.returncode}"}
        if (work / "result.json").exists():
            result = json.loads((work / "result.json").read_text(encoding="utf-8"))
        if "unusable" in result:
            raise NotInstalled(plainly(result["unusable"]))
        if "snippet" in result:
            return [judge(SNIPPET, "the run", [Finding(None, plainly(result["snippet"]))])]
        texts: Any = result["texts"]
        cases: Any = result["cases"]
        lines = [judge(SNIPPET, "the run", [Finding(0.0)])]
        for (name, _, is_right), got in zip(questions, texts, strict=True):
            cause = plainly(got.get("error", "it differs from the source tokenizer's"))
            is_same = "value" in got and is_right(got["value"])
            lines.append(
                judge("tokenizer", name, [Finding(0) if is_same else Finding(None, cause)])
            )
        for probe, got in zip(probes, cases, strict=True):
            if "error" in got:
                lines.append(judge(probe.name, "the run", [Finding(None, plainly(got["error"]))]))
                continue
            answer = [{n: _read(t, work) for n, t in call.items()} for call in got["value"]]
            found = probe.findings(answer, model.manifest.peaks)
            lines += [judge(probe.name, name, found[name], bounds[name]) for name in found]
    return lines


def _questions(model: Model) -> Iterator[_Question]:
    if (tokenizer := model.tokenizer) is None:
        return
    if "text" not in model.reads:
        is_read = model.generates or model.task == "automatic-speech-recognition"
        for ids, text in tokenizer.decoded if is_read else ():
            yield "decoding", {"ids": ids}, text.strip().__eq__
        return
    taken = {each.name for each in model.manifest.graphs[0].inputs}
    for texts, encoding in tokenizer.encoded:
        # No pipeline gives a pair to these, and their tokenizers' rules for one are often unused.
        if len(texts) == 1 or model.task in ("text-classification", "question-answering"):
            wanted = {n: encoding[n] for n in ("input_ids", "token_type_ids") if n in encoding}
            name = "a text" if len(texts) == 1 else "a pair"
            yield name, {"texts": texts}, _gives({n: wanted[n] for n in wanted.keys() & taken})
    is_dated = "strftime_now" in str(tokenizer.settings["chat_template"])  # Midnight may pass.
    for messages, ids in tokenizer.chats if model.task == "text-generation" else ():
        if not is_dated:
            yield "a chat", {"messages": messages}, _gives({"input_ids": ids})


def _gives(wanted: dict[str, list[int]]) -> Callable[[Any], bool]:
    """Where its tokenizer gives no token types, the library feeds zeros."""
    return lambda got: all(got.get(name, [0] * len(ids)) == ids for name, ids in wanted.items())


def _order(probe: Probe, files: Iterator[Path]) -> dict[str, Any]:
    inputs, order = dict(probe.case.inputs), dict[str, Any]()
    inputs.pop("position_ids", None)
    if decoding := probe.case.decoding:
        first, last = decoding.ends[0], decoding.ends[-1]
        order["decoding"] = {"later": decoding.ids[:, first:last].T.tolist()}
        if inputs:
            order["decoding"]["prompt"] = decoding.ids[:, :first].tolist()
        else:
            inputs = {"input_ids": decoding.ids, "attention_mask": decoding.mask}
            inputs = {name: value[:, :first] for name, value in inputs.items()}
    return order | {
        "inputs": {name: _write(value, next(files)) for name, value in inputs.items()},
        "outputs": list(probe.wanted[0]),
        "tower": probe.tower and Path(probe.tower.file).stem,
    }


def _write(array: np.ndarray, path: Path) -> dict[str, Any]:
    array.tofile(path)
    return {"type": array.dtype.name, "dims": array.shape, "file": path.name}


def _read(tensor: dict[str, Any], folder: Path) -> np.ndarray:
    return np.fromfile(folder / tensor["file"], tensor["type"]).reshape(tensor["dims"])
