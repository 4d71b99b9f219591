"""The benchmark's arithmetic and its page. No test here depends on a timing."""

import shutil

import numpy as np
import pytest

from benchmarks import accuracy, cases, page
from benchmarks.contenders import PEERS, entrants
from benchmarks.listing import listing
from benchmarks.measure import is_right
from benchmarks.results import key_of, vector_words
from benchmarks.table import DISTILBERT, MINILM, RESNET, SMOLLM, WHISPER, matching, rows_for
from onnxkiln_workers.samples import built_in

ROWS = rows_for("cpu")


def test_no_calibration_sees_the_benchmarks_texts():
    texts = cases.texts()
    assert len(set(texts)) == len(texts) >= 300
    assert set(texts).isdisjoint(text for (text,) in built_in("text").texts)


@pytest.mark.parametrize(
    ("model", "expected", "actual", "scores"),
    [
        (MINILM, [[1, 0], [0, 2]], [[3, 0], [1, 0]], {"cosine": 0.5}),
        (DISTILBERT, [[1, 0], [0, 2]], [[3, 0], [1, 0]], {"labels": 0.5}),
        (DISTILBERT, [[1, 0]], [[np.nan, 0]], {"labels": 0}),
        (RESNET, [[1, 0]], [[3, 2]], {"labels": 1, "KL": 0}),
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
    [("", 34), ("optimizers", 17), ("generation,fp32", 2), ("smollm2,INT4", 4), ("bert", 0)],
)
def test_rows_are_chosen_by_whole_words(words, count):
    assert len(matching(ROWS, words)) == count


def test_whisper_is_not_judged_on_its_prompt():
    case, logits = {"decoder_input_ids": np.zeros((1, 6))}, np.arange(6)[None, :, None]
    for output in (logits, logits[:, 3:]):  # An engine may leave those positions out itself.
        assert accuracy.judged(WHISPER, case, output).ravel().tolist() == [3, 4, 5]


def test_each_row_has_its_own_result_and_every_rival_that_it_names():
    assert len({key_of(row) for row in ROWS}) == len(ROWS)
    for row in ROWS:
        peers = {each.name for each in entrants(row, "cpu") if each in PEERS}
        named = {rival.name for rival in row.rivals}
        assert named <= peers if row.suite == "optimizers" else named == peers


@pytest.mark.parametrize(
    ("precision", "tokens", "verdict"),
    [
        ("fp32", np.arange(64), True),
        ("fp32", np.arange(64) % 63, False),
        ("int8", np.arange(64) % 63, True),
        ("int8", np.arange(63), False),
    ],
)
def test_a_generation_has_all_its_tokens_and_in_fp32_the_plain_exports(precision, tokens, verdict):
    (row,) = matching(ROWS, f"generation T5 {precision}")
    assert is_right(row, "cpu", {}, np.arange(64), tokens) == verdict


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("sse2 avx2 fma", " (AVX2, without VNNI)"),
        ("avx2 avx_vnni", " (AVX2, with VNNI)"),
        ("avx2 avx512f", " (AVX-512, without VNNI)"),
        ("avx2 avx512f avx512_vnni", " (AVX-512, with VNNI)"),
        ("asimd asimddp", ""),
    ],
)
def test_a_cpu_is_named_with_its_vector_instructions(flags, words):
    assert vector_words(f"flags\t\t: {flags}\n") == words


def cells_of(row, peer=2.0, **ours):
    """Ours has a speed-up of 3, and just meets the bounds."""
    cell = {"value": 3.0, "low": 2.9, "high": 3.1, "accuracy": dict(row.bounds)}
    theirs = cell | {"value": peer, "accuracy": {"KL": 0.2}}
    found = {each.name: theirs for each in entrants(row, "cpu")}
    return found | {"plain": 1000.0, "onnxkiln": ours.get("fault") or cell | ours}


def results_of(rows, **ours):
    found = {key_of(row): cells_of(row, **ours) for row in rows}
    return {"rows": found, "machine": dict.fromkeys(found, "Here."), "size": {}, "cost": {}}


@pytest.fixture
def published(tmp_path):
    (tmp_path / "images").mkdir()
    shutil.copy(page.DOCS / "speed.md", tmp_path)

    def publish(results):
        """The new lines of the page."""
        before = (tmp_path / "speed.md").read_text().splitlines()
        page.publish(results, tmp_path)
        after = (tmp_path / "speed.md").read_text().splitlines()
        return "\n".join(line for line in after if line not in before)

    return publish


@pytest.mark.parametrize("suite", ["generation", "calls", "optimizers"])
def test_a_whole_table_is_written_and_a_part_of_one_is_not(published, tmp_path, suite):
    whole = page.rows_shown(suite)
    new = published(results_of([*whole, *matching(ROWS, "SmolLM2")]))
    assert new.count("**3.00**") == len(whole)
    assert "missed" not in new and "|  |" not in new
    assert [path.name for path in (tmp_path / "images").iterdir()] == [f"speed-{suite}.svg"]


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
def test_a_missed_target_is_marked(ours, words):
    (row,) = matching(ROWS, "optimizers int4")
    assert words in listing({row: cells_of(row, **ours)}, "cpu")


@pytest.mark.parametrize(
    ("row", "figures", "words"),
    [
        ("smollm2 int8 out", {"peer": 2.97}, "ahead of llama.cpp Q8_0 (1.01); ahead of CT"),
        ("smollm2 int8 out", {"peer": 3.0}, "ahead of llama.cpp Q8_0 (1.00), missed;"),
        ("smollm2 int4 out", {"peer": 3.1}, "level with llama.cpp Q4_0 (0.97); level"),
        ("smollm2 int4 out", {"peer": 3.2}, "level with llama.cpp Q4_0 (0.94), missed;"),
        ("smollm2 int4 out", {"fault": "wrong"}, "level with llama.cpp Q4_0 (0.00), missed;"),
        ("resnet-50", {"accuracy": {"KL": 0.1}}, "(1.50); a lower KL than it;"),
        ("resnet-50", {"accuracy": {"KL": 0.3}}, "(1.50); a lower KL than it, missed;"),
        ("generation t5 fp32", {}, "; 192 tokens/s; 1.50 from the graph |"),
    ],
)
def test_ours_is_set_against_its_rivals(row, figures, words):
    (row,) = matching(ROWS, row)
    (line,) = (
        line
        for line in listing({row: cells_of(row, **figures)}, "cpu").splitlines()
        if "| onnxkiln |" in line
    )
    assert words in line


def test_a_gpu_is_not_held_to_the_cpus_targets():
    (row,) = matching(ROWS, "optimizers int4")
    assert "missed" not in listing({row: cells_of(row, value=0.5)}, "cuda")
