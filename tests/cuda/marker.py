"""Tests marked `cuda` run wherever there is a GPU and onnxruntime-gpu, and skip elsewhere."""

from functools import cache

import pytest


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the `cuda` tests, GPU or not")


def pytest_runtest_setup(item):
    is_optional = item.get_closest_marker("cuda") and not item.config.getoption("--cuda")
    if is_optional and (lack := _what_is_lacking()):
        pytest.skip(lack)


@cache
def _what_is_lacking():
    """Not whether the provider loads: with both in place, a failure to load must fail the tests."""
    import onnxruntime

    from onnxkiln_workers.pipeline.runtime.machine import gpu_name
    from onnxkiln_workers.pipeline.runtime.sessions import CUDA

    if gpu_name() is None:
        return "no NVIDIA GPU"
    return None if CUDA in onnxruntime.get_available_providers() else "run `make install-cuda`"
