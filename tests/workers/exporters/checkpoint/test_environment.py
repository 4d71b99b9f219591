"""The folder for transformers 5, built here from one small package."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_LIBRARIES", str(tmp_path / "libraries"))
    monkeypatch.setattr(environment, "PINS", environment.PINS[-1:])
    monkeypatch.setattr(environment, "_WRITE_CATALOG", "import sys; open(sys.argv[1], 'x')")


@pytest.mark.wide
def test_two_builders_leave_one_whole_folder(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: environment.prepare(), range(2))
    assert [one] == [other] == list((tmp_path / "libraries").iterdir())
    assert (one / environment.CATALOG).exists() and (one / "truststore").is_dir()


def test_a_failed_build_names_the_way_out_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "PINS", (str(tmp_path / "absent-1-py3-none-any.whl"),))
    with pytest.raises(KilnError, match="onnxkiln prepare") as caught:
        environment.prepare()
    assert caught.value.code == ErrorCode.NEEDS_TRANSFORMERS_5
    assert not list((tmp_path / "libraries").iterdir())
