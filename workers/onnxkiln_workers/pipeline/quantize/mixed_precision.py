"""Lower every layer; while the check fails, raise the layers that do most harm for their size."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from onnxkiln_workers.contract.accuracy import Accuracy, Layer, Precision
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.progress import Emit, Log
from onnxkiln_workers.passes.quantize.rewrite import SWITCH
from onnxkiln_workers.pipeline.quantize.accuracy import AccuracyCheck
from onnxkiln_workers.pipeline.quantize.converter import Converter, Key, Plan
from onnxkiln_workers.pipeline.runtime.progress import counted
from onnxkiln_workers.reporting.captions import against_bounds

_HIGHER: dict[Precision, Precision] = {"int4": "int8", "int8": "fp32", "fp16": "fp32"}
# The probe's harms only roughly add up to the check's figures. So a step aims a fifth past the
# bound, as a near miss costs a whole try; and it removes at most four fifths of the harm.
_AIM, _LEAST_LEFT = 0.8, 0.2
# These suffer in proportion to the outputs' error, and the harm to its square.
_LINEAR = {"label_agreement", "agreement_beyond_ties", "top_token_agreement", "probability_shift"}
# The share of the multiplied weights that stays at a precision, for it to deserve its name. Among
# other candidates, one that is mostly at the next precision is only that candidate again.
_LEAST_KEPT, _LEAST_KEPT_AMONG_OTHERS = 0.1, 0.5
# Each batch of the probe measures the more harmful half of the layers again. But a harm is noise on
# fewer answers than this, and this many layers are always measured on every batch.
_LEAST_ANSWERS, _LEAST_LAYERS = 16, 24


class Quantizer:
    """Lowers the fp32 graphs in `source` as far as the check allows."""

    def __init__(self, source: Path, check: AccuracyCheck, emit: Emit) -> None:
        self.check, self.converter, self.emit = check, Converter(source, check), emit

    def judge(self, folder: Path) -> Accuracy:
        return self.check.judge(folder)[0]

    def lower(
        self, precision: Precision, folder: Path, *, among_others: bool = False
    ) -> tuple[list[Layer], Accuracy]:
        """The first plan that passes, or the last one tried. Its graphs are in `folder`."""
        if precision != "fp16" and not self.converter.sizes:
            raise KilnError(
                ErrorCode.INVALID_VALUE,
                f"The model has no weight matrix that {precision} applies to. Ask for fp32.",
            )
        folder.mkdir(parents=True, exist_ok=True)
        least_kept = _LEAST_KEPT_AMONG_OTHERS if among_others else _LEAST_KEPT
        plan: dict[Key, Precision] = dict.fromkeys(self.converter.sizes, precision)
        # Of several precisions the last is int4, and one calibration serves them all.
        self.converter.expects_gptq |= among_others
        self.converter.formats.allow_shortcuts(precision == "int8")
        layers, accuracy, is_whole = self._try(precision, plan, folder)
        while not accuracy.passed and self.converter.formats.drop_shortcuts():
            self.emit(Log(message="Trying again with fewer shortcuts."))
            layers, accuracy, is_whole = self._try(precision, plan, folder)
        # From int4 there are two steps up, and the harm is measured anew for the second.
        for _ in range(2 if precision == "int4" else 1):
            if accuracy.passed:
                break
            harms = self._harms(plan)
            queue = list(self._most_harmful_first(harms, plan, precision, least_kept))
            while queue and not accuracy.passed:
                target = sum(harms.values()) * _share_to_leave(accuracy)
                while queue:
                    key = queue.pop(0)
                    plan[key], harms[key] = _HIGHER[plan[key]], 0.0
                    if 0 < sum(harms.values()) <= target:
                        break
                layers, accuracy, is_whole = self._try(precision, plan, folder)
        return layers, accuracy if is_whole else self.judge(folder)

    def _try(
        self, precision: Precision, plan: Plan, folder: Path
    ) -> tuple[list[Layer], Accuracy, bool]:
        layers = self.converter.build(precision, plan, folder)
        accuracy, is_whole = self.check.judge(folder, give_up=True)
        raised = sum(own != precision for own in plan.values())
        figures = ", ".join(against_bounds(accuracy))
        figures += "" if is_whole else "; given up before the last sample"
        self.emit(Log(message=f"{precision}, {raised} of {len(plan)} layers higher: {figures}"))
        return layers, accuracy, is_whole

    def _harms(self, plan: Plan) -> dict[Key, float]:
        """The damage when one layer alone is at its planned precision, by successive halving."""
        self.emit(Log(message=f"Measuring how sensitive each of {len(plan)} layers is."))
        with TemporaryDirectory(dir=self.check.scratch) as folder:
            numbers = self.converter.build_switched(plan, Path(folder))
            if not numbers:
                return {}
            model, keys, answers = self.check.open(Path(folder)), list(numbers), 0
            harms = dict.fromkeys(numbers, 0.0)
            model.settings = {SWITCH: np.array([-1])}
            for trial, expected in list(self.check.probe(model)):
                before = sum(harms[key] for key in keys)
                for key in counted(keys, "sensitivity of layer"):
                    model.settings = {SWITCH: np.array([numbers[key]])}
                    harms[key] += self.check.damage(model, trial, expected)
                # The layers that were not measured again keep their proportion to the others.
                growth = sum(harms[key] for key in keys) / before if before else 1.0
                harms |= {key: harms[key] * growth for key in harms.keys() - keys}
                if (answers := answers + sum(map(len, expected))) >= _LEAST_ANSWERS:
                    keys = self._by_harm(harms, keys)[: max(len(keys) // 2, _LEAST_LAYERS)]
        return harms

    def _by_harm(self, harms: dict[Key, float], keys: Iterable[Key]) -> list[Key]:
        return sorted(keys, key=lambda key: -harms[key] / self.converter.sizes[key][0])

    def _most_harmful_first(
        self, harms: dict[Key, float], plan: Plan, precision: Precision, least_kept: float
    ) -> Iterator[Key]:
        sizes = self.converter.sizes
        multiplied = {key: size for key, (size, is_multiplied) in sizes.items() if is_multiplied}
        spare = sum(size for key, size in multiplied.items() if plan[key] == precision)
        spare -= int(least_kept * sum(multiplied.values()))
        for key in self._by_harm(harms, harms):
            cost = multiplied.get(key, 0) if plan[key] == precision else 0
            if cost <= spare:
                spare -= cost
                yield key


def _share_to_leave(accuracy: Accuracy) -> float:
    """Of the harm, for the worst metric to reach its bound."""
    shares = [1.0]
    for result in (result for result in accuracy.results if not result.passed):
        perfect = 0 if result.limit == "max" else 1
        share = 0 if result.value is None else (result.bound - perfect) / (result.value - perfect)
        shares.append(share**2 if result.metric in _LINEAR else share)
    shares += [((each.bound or 0) / each.drop) ** 2 for each in accuracy.scores if not each.passed]
    return max(_LEAST_LEFT, _AIM * min(shares))
