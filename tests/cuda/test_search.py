"""On a GPU, a lower precision's passes are judged in fp16. The search is given its findings."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.pipeline.runtime.gpu_memory import OutOfGpuMemory
from tests.workers.pipeline.test_search import (  # noqa: F401  (the fixture)
    FUSE,
    MISSED,
    PADDING,
    PASSES,
    Bench,
    builds_lie_in_a_new_folder,
)


class Gpu(Bench):
    """`error` says how a set of passes fails below fp32."""

    def __init__(self, speed=lambda bench: 2.0, error=lambda passes: None, **options):
        super().__init__(speed, **options)
        self.error = error

    def lower(self, base, precision):
        (folder := Path(f"{base.folder}-{precision}")).mkdir()
        error = self.error(base.passes)
        return replace(base, folder=folder, precision=precision, benchmark=None, error=error)

    def quantize(self, base):
        return [base if p == "fp32" else self.lower(base, p) for p in self.precisions]

    def benchmark(self, build):
        assert build.folder.is_dir()
        return super().benchmark(build)

    def search(self, named=False):
        search = replace(super().search(named), times_unchecked=False)
        return replace(search, halve=lambda base: self.lower(base, "fp16"))

    def dropped(self, named=False):
        search = self.search(named)
        self.builds = search.timed(*search.lowered(self.verified()))
        assert all(build.folder.is_dir() for build in self.builds)
        return {build.precision: [each.name for each in build.dropped] for build in self.builds}


def slow(in_fp32=None, in_fp16=None):
    """fp16 itself gives three times the speed, so no build in it is slower than the baseline."""

    def speed(bench):
        gain, costly = (1, in_fp32) if bench.timed.precision == "fp32" else (3, in_fp16)
        return gain * (0.7 if costly in bench.built else 1.2 if bench.built else 1)

    return speed


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_pass_goes_for_the_time_that_it_costs_in_fp16_and_not_in_fp32(precision):
    gpu = Gpu(slow(in_fp32=FUSE, in_fp16=PADDING), precisions=[precision])
    assert gpu.dropped() == {precision: [PADDING]}
    assert "fp32" not in gpu.measured
    (build,) = gpu.builds
    assert build.benchmark.speedup.value == pytest.approx(3.6)
    assert "0.70x" in build.dropped[0].reason and "fp16" in build.dropped[0].reason
    assert list(Path().glob("*-*-*")) == [build.folder]


def test_under_auto_fp32_and_the_others_each_keep_their_own_passes():
    gpu = Gpu(slow(in_fp32=FUSE, in_fp16=PADDING), precisions=["fp32", "fp16", "int4"])
    assert gpu.dropped() == {"fp32": [FUSE], "fp16": [PADDING], "int4": [PADDING]}


@pytest.mark.parametrize(("precision", "named"), [("fp32", False), ("fp16", True)])
def test_no_other_build_is_made_for_fp32_or_for_named_passes(precision, named):
    gpu = Gpu(slow(in_fp16=PADDING), precisions=[precision])
    assert (gpu.dropped(named), gpu.made) == ({precision: []}, [PASSES])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_pass_that_fails_only_in_fp16_is_left_out(precision):
    gpu = Gpu(error=lambda passes: MISSED if FUSE in passes else None, precisions=[precision])
    assert gpu.dropped() == {precision: [FUSE]}
    (build,) = gpu.builds
    assert build.error is None and build.dropped[0].reason == "It failed in fp16. It missed."


def test_no_pass_is_blamed_for_what_fp16_itself_does():
    gpu = Gpu(error=lambda passes: MISSED, precisions=["fp16"])
    assert (gpu.dropped(), gpu.builds[0].error, len(gpu.made)) == ({"fp16": []}, MISSED, 2)


def test_nor_for_a_full_gpu():
    gpu = Gpu(error=lambda passes: OutOfGpuMemory() if passes else None, precisions=["fp16"])
    with pytest.raises(KilnError, match="GPU is out of memory"):
        gpu.dropped()


def test_a_candidate_that_has_not_run_the_parity_cases_stays_out_of_this_process():
    gpu = Gpu(error=lambda passes: MISSED, precisions=["int4"])
    (missed,) = gpu.quantize(base := gpu.verified())
    gpu.search().timed(base, [replace(missed, accuracy=SimpleNamespace(passed=False))])
    assert gpu.measured == []
