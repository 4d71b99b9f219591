"""Published names stay. To publish new ones: `make docs`."""

import json
from pathlib import Path

import pytest

from onnxkiln_workers.contract.schemas import (
    PUBLIC_TYPES,
    current_schemas,
    lost_names,
    write_schemas,
)

ROOT = Path(__file__).parents[3]


def committed(name):
    return json.loads((ROOT / "schemas" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", PUBLIC_TYPES)
def test_no_published_name_has_left(name):
    assert lost_names(committed(name), current_schemas()[name]) == []


def test_a_request_needs_nothing_but_the_model():
    assert current_schemas()["request"]["required"] == ["model_id"]


def test_a_removal_at_any_depth_is_seen_and_an_addition_is_not():
    whole, reduced = committed("event"), committed("event")
    del reduced["$defs"]["Workload"]["properties"]["name"]
    reduced["$defs"]["Job"]["properties"]["status"]["enum"].remove("queued")
    assert lost_names(whole, reduced) == [
        "(status).job.request.workloads[].name",
        "(status).job.request.workloads[].name: string",
        "(status).job.status = queued",
    ]
    assert lost_names(reduced, whole) == []


def test_regenerating_never_drops_a_name(tmp_path):
    (tmp_path / "error-codes.json").write_text('{"enum": ["once_published"]}')
    with pytest.raises(SystemExit, match="once_published"):
        write_schemas(tmp_path)


def test_every_published_error_code_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [code for code in committed("error-codes")["enum"] if f"`{code}`" not in manual] == []
