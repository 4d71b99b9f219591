"""Publishing as users meet it: real commands and a real service, with a mock of the Hub."""

import html
import json
import threading

import psutil
import pytest

from tests.mock_commits import Account
from tests.mock_hub import serve_hub
from tests.service.hooks import senders
from tests.service.processes import (
    SCRIPTED,
    assert_problem,
    assert_refused,
    eventually,
    gone,
    onnxkiln,
    serving,
)
from tests.workers.jobs.publish.artifacts import READER, TOKEN, files_in, published

TRIGGERS = """
triggers:
  - sender: huggingface
    repository: "*"
    request: {publish: acme/$name-onnx, target: onnx, min_onnxruntime: "1.20"}
  - sender: huggingface
    repository: acme/*
    request: {publish: $owner/$name}
"""
PUBLISHING = {"ONNXKILN_PUBLISH_TOKEN": TOKEN, "ONNXKILN_PUBLISH_REPOSITORIES": "acme/*"}


@pytest.fixture(scope="module")
def hub():
    with serve_hub() as hub:
        hub.git.accounts |= {TOKEN: Account("acme"), READER: Account("acme", "read")}
        yield hub


@pytest.fixture
def git(hub):
    hub.git.repos.clear(), hub.git.faults.clear(), hub.git.stored.clear()
    hub.git.on_commit = None
    return hub.git


@pytest.fixture(scope="module")
def service(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("publishing")
    (folder / "triggers.yml").write_text(TRIGGERS)
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": READER, **PUBLISHING, **senders.SETTINGS}
    with serving(folder, ONNXKILN_TRIGGERS_FILE="triggers.yml", **variables, **SCRIPTED) as service:
        yield service


def settled(service, job_id):
    eventually(lambda: service.job(job_id)["publication"]["status"] not in ("waiting", "pending"))
    return service.job(job_id)["publication"]


def test_a_webhook_keeps_repositories_in_step_and_our_pushes_start_nothing(service, git):
    source, answers = git.repo("acme/measured", {"config.json": b"{}"}), []

    def call_webhook(name, before, after):
        refs = [{"ref": senders.MAIN, "oldSha": before, "newSha": after}]
        post = senders.huggingface(after, repo={"type": "model", "name": name}, updatedRefs=refs)
        answers.append(service.http.post(**post).json())

    git.on_commit = call_webhook
    call_webhook("acme/measured", source.head, commit := source.add({"weights": b"new"}))
    apart, beside = (settled(service, job["id"]) for job in answers[0]["jobs"])
    copy = git.repos["acme/measured-onnx"]
    assert (apart["commit"], beside["commit"]) == (copy.head, source.head)
    report = json.loads(copy.files["report.json"])
    assert (report["source"]["commit"], report["target"]["name"]) == (commit, "onnx")
    assert report["requires"]["min_onnxruntime"] == "1.20"
    assert "onnx/model.onnx" in source.files
    assert [answer["jobs"] for answer in answers[1:]] == [[]] * 3  # With the new repository's.


@pytest.mark.wide
def test_the_page_shows_a_push_and_nothing_shows_its_token(service, git):
    repo = git.repo("acme/taken", {"model.onnx": b"mine"})
    job_id = service.submit("test/lists-its-environment", publish="acme/taken")
    assert "did not push: model.onnx" in settled(service, job_id)["error"]
    assert "did not push: model.onnx" in service.http.get(f"/ui/jobs/{job_id}").text

    repo.add({"model.onnx": None})
    git.faults["commit"] = [(403, {"X-Error-Message": f"<b>{TOKEN}</b>"})]
    page = service.http.post(f"/ui/jobs/{job_id}/publish").headers["location"]
    again = page.rpartition("/")[2]
    eventually(lambda: service.job(again)["publication"]["error"])
    waiting = service.http.get(page).text
    assert html.escape("<b>[hidden]</b>") in waiting and "data-refresh" in waiting
    push = settled(service, again)
    assert (push["status"], push["attempts"], push["commit"]) == ("published", 2, repo.head)
    done = service.http.get(page).text
    assert f'href="{push["url"]}"' in done and "data-refresh" not in done

    told = json.dumps([*service.events(job_id), *service.events(again)])
    assert "HF_TOKEN" in told and "PUBLISH_TOKEN" not in told
    stored = b"".join(file.read_bytes() for file in service.home.glob("onnxkiln.sqlite*"))
    assert TOKEN not in told + waiting + service.log.read_text() + stored.decode("latin-1")
    (worker,) = psutil.Process(service.process.pid).children()
    assert TOKEN not in worker.environ().values()


def test_an_unlisted_repository_is_refused_at_each_door(service, git):
    fields = {"model_id": "test/works", "publish": "other/works"}
    assert_problem(service.http.post("/optimize", json=fields), 403, "publish_not_allowed")
    by_ci = senders.ci(senders.new_commit(), **fields)
    assert_problem(service.http.post(**by_ci), 403, "publish_not_allowed")
    form = service.http.post("/", data=fields)
    assert 'name="publish" aria-invalid="true"' in form.text and "other/works" in form.text


@pytest.mark.wide
def test_submit_waits_for_the_push_and_fails_with_it(service, git, tmp_path):
    def submit(name, *flags):
        url = service.http.base_url
        return onnxkiln("submit", "test/works", f"--url={url}", f"--publish={name}", *flags)

    done = submit("acme/works", "--wait", "--json")
    assert json.loads(done.stdout)["publication"]["commit"] == git.repos["acme/works"].head
    git.repo("acme/taken", {"model.onnx": b"mine"})
    assert_refused(submit("acme/taken", "-o", tmp_path / "out"), 1, "publish_failed")
    assert files_in(tmp_path / "out").keys() == published(git.repos["acme/works"]).keys()


@pytest.mark.wide
@pytest.mark.parametrize("backend", ["postgresql"], indirect=True)
def test_a_push_outlasts_a_service_that_is_killed_during_it(backend, git, tmp_path):
    variables = {"HF_ENDPOINT": git.url, **PUBLISHING, **backend.variables, **SCRIPTED}
    uploading, killed = threading.Event(), threading.Event()
    git.faults["put"] = [lambda: (uploading.set(), killed.wait(60))]
    with serving(tmp_path, **variables) as service:
        job_id = service.submit("test/large", publish="acme/large")
        eventually(uploading.is_set)
        children = psutil.Process(service.process.pid).children()
        service.process.kill()
        eventually(lambda: all(map(gone, children)))
        killed.set()
    backend.sql("UPDATE pushes SET claimed_until = due_at")  # As it is half a minute later.
    with serving(tmp_path, "--workers=0", **variables) as service:
        push, repo = settled(service, job_id), git.repos["acme/large"]
        assert (push["status"], push["commit"], len(repo.commits)) == ("published", repo.head, 2)
        assert (len(repo.files["model.onnx_data"]), service.stored("scratch")) == (20 << 20, [])


@pytest.mark.wide
def test_a_service_does_not_start_with_a_write_token_that_its_pipeline_would_see(tmp_path):
    variables = {"ONNXKILN_HOME": tmp_path, "HF_TOKEN": TOKEN, **PUBLISHING}
    assert_refused(onnxkiln("serve", "--port=0", **variables), 2, "invalid_setting")


@pytest.mark.wide
def test_a_local_run_checks_first_publishes_last_and_keeps_its_folder(git, tmp_path):
    def run(*arguments, token=TOKEN):
        return onnxkiln(*arguments, cwd=tmp_path, HF_ENDPOINT=git.url, HF_TOKEN=token, **SCRIPTED)

    optimize = ("optimize", "test/measured", "-o", "out", "--publish", "acme/measured")
    assert_refused(run(*optimize, token=READER), 2, "publish_not_allowed")
    assert list(tmp_path.iterdir()) == []
    assert_refused(run(*optimize, "--min-fused-share=1"), 1, "gate_failed")
    assert git.repos == {}

    git.faults["commit"] = [403]
    assert_refused(failed := run(*optimize), 1, "publish_failed")
    again = run(*failed.stderr.rpartition("run: onnxkiln ")[2].split())
    repo = git.repos["acme/measured"]
    assert again.stdout == f"{git.url}/acme/measured/tree/{repo.head}\n"
    assert published(repo) == files_in(tmp_path / "out")
