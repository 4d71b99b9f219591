import pytest

from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.pipeline.search import keep_sound_passes

CLEAN, FUSE, EXPAND = NAMES = ("clean-up", "attention-fusion", "expand-removal")


def search(is_wrong, names=NAMES):
    calls = []

    def attempt(chosen):
        calls.append(tuple(chosen))
        finding = Finding(0.5 if is_wrong(set(chosen)) else 0.0)
        return tuple(chosen), Parity.of([judge("a case", "logits", [finding])])

    return keep_sound_passes(names, attempt), calls


def test_sound_passes_are_built_once():
    sound, calls = search(lambda _: False)
    assert (sound.passes, sound.dropped, calls) == (NAMES, [], [NAMES])


@pytest.mark.parametrize(
    ("is_wrong", "kept"),
    [
        (lambda chosen: CLEAN in chosen, (FUSE, EXPAND)),
        (lambda chosen: FUSE in chosen, (CLEAN, EXPAND)),
        (lambda chosen: EXPAND in chosen, (CLEAN, FUSE)),
        (lambda chosen: {CLEAN, EXPAND} & chosen, (FUSE,)),
        (lambda chosen: {FUSE, EXPAND} <= chosen, (CLEAN, FUSE)),
        (bool, ()),
    ],
)
def test_only_faulty_passes_are_dropped_and_the_last_build_is_the_result(is_wrong, kept):
    sound, calls = search(is_wrong)
    assert sound.parity.passed
    assert sound.passes == sound.result == calls[-1] == kept
    assert {entry.name for entry in sound.dropped} == set(NAMES) - set(kept)
    assert all("a case" in entry.reason for entry in sound.dropped)


@pytest.mark.parametrize("names", [NAMES, ()])
def test_no_pass_is_blamed_for_a_wrong_input(names):
    sound, calls = search(lambda _: True, names)
    assert not sound.parity.passed
    assert (sound.dropped, calls[-1]) == ([], ())


def test_a_pass_that_raises_is_dropped():
    sound, _ = search(lambda chosen: FUSE in chosen and 1 / 0)
    assert sound.passes == (CLEAN, EXPAND)
    assert "ZeroDivisionError" in sound.dropped[0].reason


def test_a_full_disk_is_not_blamed_on_a_pass():
    def full(chosen):
        if chosen:
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        search(full)
