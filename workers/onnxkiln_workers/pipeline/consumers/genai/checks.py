"""Hold the delivered folder to the source, in the engine itself or else in onnxruntime.

A quantized build has no tokens to match, and its int8 activations turn the last bit of a sum into
a visible difference. So its rewrite is compared with the build that passed the accuracy check,
both in float arithmetic on the same quantized weights, to the bound of fp32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onnxkiln_workers.contract.errors import KilnError, one_line
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import (
    MAX_BOUND,
    UNJUDGED,
    Finding,
    bound_for,
    judge,
)
from onnxkiln_workers.exporters.bundle.cases import Decoding
from onnxkiln_workers.exporters.bundle.generation import GREEDY, Search
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.genai.config import Config
from onnxkiln_workers.pipeline.consumers.genai.engine import Engine, EngineError
from onnxkiln_workers.pipeline.consumers.genai.graph import save_with_float_arithmetic
from onnxkiln_workers.pipeline.consumers.genai.trials import (
    Trial,
    in_onnxruntime,
    padded_right,
    trials_of,
)
from onnxkiln_workers.pipeline.runtime.machine import cpu_limit
from onnxkiln_workers.pipeline.runtime.progress import doing

_SEARCH = "generate, greedy"
_IN_FLOAT = "Against the build that passed the accuracy check, both in float arithmetic."


@dataclass(frozen=True)
class Checks:
    delivery: Delivery
    graph: Graph

    def trials(self, context: int) -> list[Trial]:
        """While the folder still holds the checked build."""
        trials = list(trials_of(self.delivery.bundle, context))
        if self._is_exact:
            return trials
        doing("running the quantized build in float arithmetic")
        with self._comparable() as folder:
            found = self._in_onnxruntime(folder, [trial.decoding for trial in trials])
        return [
            replace(trial, wanted={place: logits[place] for place in np.ndindex(logits.shape[:2])})
            for trial, logits in zip(trials, found, strict=True)
        ]

    def logits(
        self, trials: list[Trial], config: Config, engine: Engine | None
    ) -> list[ParityCase]:
        pad = config.model["pad_token_id"]
        decodings = [trial.as_fed(pad) for trial in trials]
        with self._comparable() as folder:
            config.write(folder)
            try:
                if engine is None:
                    found = self._in_onnxruntime(folder, decodings)
                else:
                    found = _in_engine(engine, folder, decodings, pad)
            except (KilnError, OSError, MemoryError):
                raise
            except Exception as error:
                cause = one_line(error).replace(str(folder), ".")
                return [judge("the parity cases", "the run", [Finding(None, cause)])]
        lines = [trial.judge(got, self._bound) for trial, got in zip(trials, found, strict=True)]
        for line in () if self._is_exact else lines:
            line.detail = line.detail or _IN_FLOAT
        return lines

    def tokens(self, config: Config, engine: Engine) -> list[ParityCase]:
        """Of a padded batch, each side under its own generation config."""
        bundle = self.delivery.bundle
        if not bundle.has(GREEDY):
            return []
        wanted = bundle.read(GREEDY, Search)
        ids, mask = wanted.inputs["input_ids"], wanted.inputs["attention_mask"]
        prompts = padded_right(ids, mask, pad := config.model["pad_token_id"]).tolist()
        order = {"threads": cpu_limit(), "prompts": prompts, "count": len(wanted.scores)}
        try:
            found = engine.call("search", self.delivery.build.folder, **order)
        except EngineError as error:
            return [judge(_SEARCH, "tokens", [Finding(None, str(error))])]
        if not self._is_exact:
            return [judge(_SEARCH, "tokens", [UNJUDGED])]
        if not config.chooses_alike:
            return []
        # To both sides padding is text, which may then be another, and lie at the other end.
        search, is_other = config.content["search"], (ids[mask == 0] != pad).any()
        counts_padding = search["no_repeat_ngram_size"] or (
            is_other and search["repetition_penalty"] != 1
        )
        rows = (row for row in range(len(ids)) if mask[row].all() or not counts_padding)
        findings = [_first_difference(wanted, row, found[row]) for row in rows]
        return [judge(_SEARCH, "tokens", findings, MAX_BOUND)]

    @property
    def _is_exact(self) -> bool:
        return self.delivery.build.precision == "fp32"

    @property
    def _bound(self) -> float:
        """The parity cases have shown how the model rounds."""
        lines = [c for c in self.delivery.build.parity.cases if c.output == self.graph.logits]
        return max([bound_for(Finding(line.error) for line in lines), *(c.bound for c in lines)])

    @contextmanager
    def _comparable(self) -> Iterator[Path]:
        folder, file = self.delivery.build.folder, self.graph.file
        if self._is_exact:
            yield folder
            return
        with TemporaryDirectory(dir=folder.parent) as copy:
            save_with_float_arithmetic(folder / file, Path(copy, file))
            yield Path(copy)

    def _in_onnxruntime(self, folder: Path, decodings: list[Decoding]) -> list[np.ndarray]:
        return in_onnxruntime(folder, self.graph, self.delivery.verifier.target, decodings)


def _in_engine(
    engine: Engine, folder: Path, decodings: list[Decoding], pad: int
) -> list[np.ndarray]:
    trials = [[each.ids[:, a:b].tolist() for a, b in each.spans()] for each in decodings]
    output = engine.scratch / "logits.npz"
    engine.call("follow", folder, threads=cpu_limit(), trials=trials, pad=pad, output=str(output))
    with np.load(output) as saved:
        return list(saved.values())


def _first_difference(wanted: Search, row: int, tokens: list[int]) -> Finding:
    """How far the source's score for the engine's token lies below its best. Only a tie may."""
    if len(tokens) != len(wanted.scores):
        return Finding(None, f"there are {len(tokens)}, not {len(wanted.scores)}")
    for token, scores in zip(tokens, (step[row] for step in wanted.scores), strict=True):
        if token != scores.argmax():
            gap = float((scores.max() - scores[token]) / np.ptp(scores[np.isfinite(scores)]))
            if gap > MAX_BOUND:
                return Finding(None, "they are not the source's, and no tie explains it")
            return Finding(gap, "A near-tie changed a token.")
    return Finding(0.0)
