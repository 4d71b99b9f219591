"""A stage's steps, on a terminal and in a log."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from onnxkiln.library.progress import showing_progress
from onnxkiln_workers.contract.progress import Log, StageStarted, Step


def shown(capsys):
    with showing_progress() as emit:
        emit(StageStarted(stage="verify"))
        for number in (7, 8):
            step = Step(name="case", number=number, total=18)
            emit(Log(message=str(step), step=step))
        emit(Log(message="A remark."))
        time.sleep(0.2)  # The spinner is drawn by a thread.
    return capsys.readouterr().err


def test_a_step_is_a_line_where_there_is_no_terminal(capsys, monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    assert shown(capsys) == "verify ...\n  case 7 of 18\n  case 8 of 18\n  A remark.\n"


def test_a_step_moves_the_spinner_on_a_terminal_and_leaves_no_line(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    text = shown(capsys)
    assert "verify: case 8 of 18" in text and "  A remark." in text
    assert "  case" not in text


def test_the_callers_streams_stay_its_own_and_a_thread_gets_no_spinner(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    streams = sys.stdout, sys.stderr
    with showing_progress():
        assert (sys.stdout, sys.stderr) == streams
    with ThreadPoolExecutor() as pool:
        assert "  case 7 of 18" in pool.submit(shown, capsys).result()
