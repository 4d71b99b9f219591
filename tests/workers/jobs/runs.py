"""Stand in for a worker: on the real store, with no child process."""

from onnxkiln_workers.contract.orders import Abilities
from onnxkiln_workers.contract.report import Machine
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.jobs.queue.attempts import begin_attempt
from onnxkiln_workers.jobs.queue.heartbeats import beat
from onnxkiln_workers.jobs.storage.artifacts import artifact_key
from tests.service.scripted.scripted_figures import report

COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40


def hire(home, name="worker", cpu="any", memory=1, gpu=None, **versions):
    machine = Machine(cpu=cpu, cores=2, memory_bytes=memory, platform="any", gpu=gpu)
    providers = ("cpu", "cuda") if gpu else ("cpu",)
    beat(home.engine, name, Abilities(providers=providers, machine=machine, versions=versions))


def submit(home, model_id="a/b", **fields):
    pinned = {} if model_id.startswith("/") else {"revision": COMMIT}
    return home.jobs.submit(OptimizeRequest(model_id=model_id, **pinned | fields))


def begin(home, job, worker="worker"):
    return begin_attempt(home.engine, job.id, worker)


def finish(home, attempt, commit=COMMIT, base=None):
    """The artifact holds the attempt's id. Its report says that it has 1,000 bytes."""
    file = home.scratch / attempt.id
    file.write_text(attempt.id)
    home.artifacts.put(artifact_key(attempt.id), file)
    made = report(commit=commit)
    made.source.base = base
    attempt.succeed(made, artifact_key(attempt.id))


def built(home, model_id="a/b", **fields):
    job = submit(home, model_id, **fields)
    finish(home, begin(home, job))
    return home.jobs.get(job.id)


def content(home, job):
    return b"".join(home.jobs.artifact(job.id).stream())


def status(home, *jobs):
    return [home.jobs.get(job.id).status for job in jobs]
