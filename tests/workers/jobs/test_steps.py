import time
from itertools import pairwise

from onnxkiln_workers.contract.orders import Optimized, OptimizeOrder
from onnxkiln_workers.contract.progress import Log, StageFinished, StageStarted, Step
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.worker.child import run_in_child
from onnxkiln_workers.jobs.worker.steps import StepPacer
from tests.service.processes import SCRIPTED
from tests.workers.jobs.runs import begin, submit


def case(number):
    step = Step(name="case", number=number, total=900)
    return Log(message=str(step), step=step)


def paced(said, until):
    """`said` is by hundredths of a second. Returns (the second, the message or stage)."""
    heard, now = [], 0

    def emit(progress):
        heard.append((now / 100, getattr(progress, "message", None) or progress.stage))

    pacer = StepPacer(emit, "starting", lambda: now / 100)
    for now in range(until * 100 + 1):
        if now in said:
            pacer.hear(said[now])
        pacer.tick()
    return heard


def test_a_flood_of_steps_is_thinned_to_the_newest_which_is_then_repeated():
    assert paced({n: case(n) for n in range(701)}, until=20) == [
        (0, "case 0 of 900"),
        (3, "case 300 of 900"),
        (6, "case 600 of 900"),
        (9, "case 700 of 900"),
        (14, "case 700 of 900, for 7 s"),
        (19, "case 700 of 900, for 12 s"),
    ]


def test_a_silent_stage_is_named_and_gets_no_step_of_the_stage_before():
    stages = {700: StageFinished(stage="export", seconds=1), 701: StageStarted(stage="verify")}
    assert paced({600: case(1), **stages}, until=13) == [
        (5, "starting, for 5 s"),
        (7, "export"),
        (7.01, "verify"),
        (12.01, "verify, for 5 s"),
    ]


def test_a_child_that_floods_and_then_holds_its_interpreter_still_reports(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", SCRIPTED["PYTHONPATH"])
    request = OptimizeRequest(model_id="test/counts-and-blocks")
    heard = []
    order = OptimizeOrder(request=request, output=tmp_path / "out", scratch=tmp_path)
    result = run_in_child(order, tmp_path, lambda one: heard.append((time.monotonic(), one)))
    assert isinstance(result, Optimized)
    cases = [one.message for _, one in heard if getattr(one, "step", None) and one.step.number]
    assert len(cases) < 6 and cases[-1].startswith("case 900 of 900, for ")
    assert max(later[0] - earlier[0] for earlier, later in pairwise(heard)) < 10


def test_a_running_job_shows_its_step_until_the_next_stage(home):
    job = submit(home)
    attempt = begin(home, job)
    for progress, step in [
        (StageStarted(stage="export"), None),
        (case(7), case(7).step),
        (Log(message='a line with "step": {} in it'), case(7).step),
        (StageStarted(stage="verify"), None),
    ]:
        attempt.record(progress)
        assert home.jobs.get(job.id).step == step
