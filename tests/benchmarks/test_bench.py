"""The benchmark's arithmetic and its page. No test here depends on a timing."""

import shutil

import numpy as np
import pytest

from benchmarks import accuracy, page
from benchmarks.contenders import entrants
from benchmarks.table import DISTILBERT, MINILM, SMOLLM, matching, rows_for
from onnxkiln_workers.samples import built_in

ROWS = rows_for("cpu")


def test_no_calibration_sees_the_benchmarks_texts():
    texts = accuracy.TEXTS.read_text().splitlines()
    assert len(set(texts)) == len(texts) >= 300
    assert set(texts).isdisjoint(text for (text,) in built_in("text").texts)


@pytest.mark.parametrize(
    ("model", "expected", "actual", "scores"),
    [
        (MINILM, [[1, 0], [0, 2]], [[3, 0], [1, 0]], {"cosine": 0.5}),
        (DISTILBERT, [[1, 0], [0, 2]], [[3, 0], [1, 0]], {"labels": 0.5}),
        (DISTILBERT, [[1, 0]], [[np.nan, 0]], {"labels": 0}),
        (
            SMOLLM,
            np.log([[0.75, 0.25]]),
            np.log([[0.1, 0.9]]) + 7,
            {"top token": 0, "KL": 0.75 * np.log(7.5) + 0.25 * np.log(0.25 / 0.9)},
        ),
    ],
)
def test_scores_are_in_the_tasks_terms(model, expected, actual, scores):
    assert accuracy.scores(model, [(np.array(expected), np.array(actual))]) == pytest.approx(scores)


def test_each_token_counts_once_however_long_its_text():
    long, short = np.eye(2)[[0, 0, 0]], np.eye(2)[[0]]
    assert accuracy.scores(SMOLLM, [(long, long), (short, 1 - short)])["top token"] == 0.75


@pytest.mark.parametrize(
    ("words", "count"),
    [("", 17), ("fp32", 12), ("int8", 4), ("smollm2,INT4", 1), ("BART", 2), ("bert", 0)],
)
def test_rows_are_chosen_by_whole_words(words, count):
    assert len(matching(ROWS, words)) == count


def results_of(rows, provider="cpu", **ours):
    def cells(row):
        cell = {"value": 3.0, "low": 2.9, "high": 3.1, "accuracy": dict(row.bounds)}
        found = {each.name: cell for each in entrants(row, provider)}
        return found | {"plain": 10.0, "onnxkiln": ours.get("fault") or cell | ours}

    titles = {row.title: cells(row) for row in rows}
    return {"rows": titles, "machine": dict.fromkeys(titles, "Here."), "size": {}, "cost": {}}


@pytest.fixture
def published(tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(page.DOCS / "speed.md", tmp_path)

    def publish(results, provider="cpu"):
        """The new lines of the page."""
        before = (tmp_path / "speed.md").read_text().splitlines()
        page.publish(results, provider, tmp_path)
        after = (tmp_path / "speed.md").read_text().splitlines()
        return "\n".join(line for line in after if line not in before)

    return publish


def test_a_whole_table_is_written_and_a_part_of_one_only_printed(published, tmp_path, capsys):
    new = published(results_of([*matching(ROWS, "int4"), *matching(ROWS, "MiniLM")]))
    assert "SmolLM2 int4" in new and "MiniLM" not in new and "missed" not in new
    assert [path.name for path in (tmp_path / "images").iterdir()] == ["speed-int4.svg"]
    assert "MiniLM int8" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        ({"value": 2.79}, "2.80, missed; top token 82.0%; KL 0.150 |"),
        (
            {"accuracy": {"top token": 0.819, "KL": 0.1}},
            "2.80; top token 82.0%, missed; KL 0.150 |",
        ),
        ({"accuracy": {"top token": 0.9, "KL": 0.151}}, "82.0%; KL 0.150, missed |"),
        ({"fault": "failed"}, "| failed |  | 2.80, missed; top token 82.0%, missed; KL 0.150, mis"),
    ],
)
def test_a_missed_target_is_marked(published, ours, words):
    assert words in published(results_of(matching(ROWS, "int4"), **ours))


def test_figures_from_a_gpu_do_not_replace_the_cpus(published, capsys):
    assert published(results_of(rows_for("cuda"), "cuda"), "cuda") == ""
    assert "SmolLM2 fp16" in capsys.readouterr().out
