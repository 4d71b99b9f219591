"""A model's revisions: pushed, fetched from the mock Hub, reported to GitHub, and shown."""

import re

import numpy as np
import pytest
from onnx import helper

from onnxkiln.dashboard.figures import number
from tests.mock_hub import Repo, serve_hub
from tests.service.hooks.senders import SETTINGS, github
from tests.service.processes import serving
from tests.service.receiver import receiving
from tests.workers.pipeline.foreign import save_graph, tensor

pytestmark = pytest.mark.wide

MODEL = "acme/reranker"
# A tiny model's latency is mostly noise, so its size is what misses a gate.
TRIGGERS = """
triggers:
  - sender: github
    repository: acme/app
    request:
      model_id: acme/reranker
      revision: $commit
      workloads: [{name: pair, batch_size: 2}]
      gates: {max_regression: 1000, max_size_bytes: %d}
"""


def save_layers(folder, count):
    """An ONNX file goes through the whole pipeline without importing PyTorch, which is slow."""
    folder.mkdir()
    nodes = [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(count)]
    random = np.random.default_rng(0)
    weights = {f"w{n}": random.normal(0, 0.1, (128, 128)).astype(np.float32) for n in range(count)}
    ends = ([tensor(name, ["batch", 128])] for name in ("x0", f"x{count}"))
    save_graph(folder / "model.onnx", nodes, *ends, weights)
    return folder


def test_a_series_of_revisions_gets_its_statuses_and_its_history(tmp_path):
    first, deeper = save_layers(tmp_path / "first", 1), save_layers(tmp_path / "deeper", 6)
    broken = save_layers(tmp_path / "broken", 1)
    (broken / "model.onnx").write_bytes(b"cut short")
    sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in (first, deeper)]
    (tmp_path / "triggers.yml").write_text(TRIGGERS % (sum(sizes) // 2))

    with (
        serve_hub() as hub,
        receiving() as receiver,
        serving(
            tmp_path,
            HF_ENDPOINT=hub.url,
            HF_HOME=tmp_path / "hub",
            HF_HUB_OFFLINE=0,
            ONNXKILN_TRIGGERS_FILE="triggers.yml",
            ONNXKILN_GITHUB_TOKEN="ghp_token",
            ONNXKILN_GITHUB_API_URL=receiver.url,
            no_proxy="127.0.0.1",
            **SETTINGS,
        ) as service,
    ):

        def push(digit, folder):
            commit = digit * 40
            hub.repos[MODEL] = Repo(folder, commit)
            job = service.ended(service.http.post(**github(commit)).json()["jobs"][0]["id"])
            pending, last = receiver.wait_for(f"/repos/Acme/App/statuses/{commit}", 2)
            assert pending.json()["state"] == "pending"
            return job, last.json()

        one, passed = push("1", first)
        two, missed = push("2", deeper)
        three, failed = push("3", broken)
        again = service.ended(service.submit(**one["request"]))
        reports = [service.http.get(job["links"]["report"]).json() for job in (one, two)]
        history = service.http.get("/ui/history", params={"model": "Acme/Reranker"}).text
        models = service.http.get("/ui/history").text
        reused = service.http.get("/ui/compare", params={"job": [one["id"], again["id"]]}).text

    assert [status["state"] for status in (passed, missed, failed)] == ["success", *["failure"] * 2]
    assert "Missed max_size_bytes." in missed["description"]
    assert "not_onnx" in failed["description"]
    assert one["id"] in [gate["baseline_job_id"] for gate in two["gates"]]
    assert again["reused_from"] == one["id"] and "the result of one run" in reused

    assert "3 revisions" in history
    drawn = re.findall(r"<title>(\w{8}): ([\d.,]+) ms(.*?)</title>", history)
    assert [(name, mark) for name, _, mark in drawn] == [
        ("11111111", ""),
        ("22222222", ", missed max_size_bytes"),
    ]
    for (_, shown, _), report in zip(drawn, reports, strict=True):
        median = report["benchmark"]["workloads"][0]["optimized"]["p50_ms"]["value"]
        assert shown == number(median)
    links = re.findall(r"/ui/compare\?job=(\w+)&amp;job=(\w+)", history)
    assert links == [(two["id"], three["id"]), (again["id"], two["id"])]
    for page in (history, models):
        assert "33333333" in page and "Not onnx." in page
