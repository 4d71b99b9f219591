"""The dashboard in Chromium, on jobs that the test moves along."""

import json
import re
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from onnxkiln_workers.contract.progress import Download, Log, StageFinished, StageStarted, Step
from onnxkiln_workers.jobs.db.listing import notable_events
from tests.lowered import lowered, missed
from tests.service.dashboard.staged import HOSTILE, a_report, of_a_graph, staging
from tests.service.processes import SCRIPTED, serving

pytestmark = pytest.mark.wide


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def job_shown(page):
    expect(page).to_have_url(re.compile(r"/ui/jobs/\w+$"))
    return page.url.rpartition("/")[2]


def test_an_example_starts_a_job_that_moves_up_the_queue(page, tmp_path):
    with staging(tmp_path) as stage:
        page.goto(stage.url)
        page.get_by_role("button", name="distilgpt2").click()
        first = job_shown(page)
        assert stage.service.job(first)["request"]["model_id"] == "distilbert/distilgpt2"
        assert stage.service.job(first)["request"]["passes"] == {"skip": None, "only": None}
        page.goto(f"{stage.url}/ui/jobs/{stage.service.submit('test/second')}")
        expect(page.locator("#queue")).to_contain_text("Number 2 in the queue")
        expect(page.locator("#queue")).to_contain_text("No worker is running")
        stage.take(first)
        expect(page.locator("#queue")).to_contain_text("Next in the queue")
        page.close()


def test_a_mistake_is_shown_beside_its_field_and_loses_nothing(page, stage):
    page.goto(stage.url)
    page.get_by_label("Optimize a model").fill("https://huggingface.co/test/model/tree/v3")
    expect(page.get_by_label("Minimum speed-up")).to_be_hidden()
    page.get_by_text("Options", exact=True).click()
    page.get_by_label("expand-removal").uncheck()
    gate = page.get_by_label("Minimum speed-up")
    gate.fill("fast")
    gate.press("Enter")
    expect(gate).to_have_accessible_description("Enter a number such as 1.2.")
    expect(gate).to_be_focused()
    gate.fill("1.25")
    gate.press("Enter")
    request = stage.service.job(job_shown(page))["request"]
    assert (request["model_id"], request["revision"]) == ("test/model", "v3")
    assert request["passes"]["skip"] == ["expand-removal"]
    assert request["gates"]["min_speedup"] == 1.25


def test_the_copied_curl_line_makes_the_same_request_as_the_form(page, stage, tmp_path):
    page.goto(stage.url)
    for fold in ("Options", "The same request as curl"):
        page.get_by_text(fold, exact=True).click()
    page.get_by_label("Optimize a model").fill("test/model")
    page.get_by_label("Workloads").fill("it's $(touch ran) `touch ran`: 7, 3")
    expect(page.locator("#command")).to_contain_text("[7, 3]")
    button(page, "Copy the curl command").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    answer = subprocess.check_output(["sh", "-c", command], cwd=tmp_path)
    button(page, "Optimize").click()
    assert json.loads(answer)["request"] == stage.service.job(job_shown(page))["request"]
    assert list(tmp_path.iterdir()) == []


def test_files_are_uploaded_once_though_the_form_comes_back(page, stage, tmp_path):
    pictures = [tmp_path / name for name in ("a.png", "it's; $(b), c.png")]
    for shade, picture in enumerate(pictures):
        Image.new("L", (8, 8), shade).save(picture)
    page.goto(stage.url)
    for fold in ("Options", "The same request as curl"):
        page.get_by_text(fold, exact=True).click()
    page.get_by_label("Optimize a model").fill("test/pictures")
    page.get_by_label("Precision").select_option("int8")
    page.get_by_label("Run it even if").check()
    page.get_by_label("Or upload files").set_input_files(pictures)
    bound = page.get_by_label("Label agreement")
    bound.fill("0.9")
    expect(page.locator("#command")).to_contain_text('"label_agreement": 0.9')
    command = page.locator("#command").text_content()
    by_curl = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path))["request"]

    bound.fill("90")
    bound.press("Enter")
    expect(bound).to_have_accessible_description(re.compile("from 0 to 1"))
    expect(page.get_by_label("Use the 2 samples already uploaded (images)")).to_be_checked()
    bound.fill("0.9")
    bound.press("Enter")
    request = stage.service.job(job_shown(page))["request"]
    assert request == by_curl
    assert (request["precision"], request["force"]) == ("int8", True)
    assert stage.service.http.get(f"/samples/{request['samples']}").json()["count"] == 2


def test_files_over_the_limit_are_refused_before_the_form_is_sent(page, tmp_path):
    with staging(tmp_path, ONNXKILN_MAX_SAMPLES_BYTES="20kB") as stage:
        page.goto(f"{stage.url}/?model=test/model")
        page.get_by_text("Options", exact=True).click()
        picker = page.get_by_label("Or upload files")

        def send(lines):
            text = "".join(f"Line {number}.\n" for number in range(lines)).encode()
            picker.set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": text})
            button(page, "Optimize").click()

        send(3000)
        expect(picker).to_be_focused()
        assert "20,000 bytes" in picker.evaluate("picker => picker.validationMessage")
        send(30)
        assert stage.service.job(job_shown(page))["request"]["samples"]
        page.close()


def test_the_plot_of_candidates_appears_when_the_job_ends(page, stage):
    attempt = stage.start(precision="auto")
    page.goto(f"{stage.url}/ui/jobs/{attempt.job_id}")
    stage.succeed(attempt, lowered(a_report(2.5)))
    expect(page.locator("#sentence")).to_have_text(
        "The int8 model runs 2.50\N{MULTIPLICATION SIGN} faster than the plain export, is 25.0% "
        "smaller, and passed the accuracy check with mean cosine 0.9981 against fp32."
    )
    passed, delivered, failed, bound = (
        page.locator(f"#candidates svg {part}").bounding_box()
        for part in (".passed .dot", ".delivered .dot", ".failed .dot", ".bound")
    )
    assert passed["x"] < delivered["x"] < failed["x"]
    assert passed["y"] < delivered["y"] < bound["y"] < failed["y"]


def test_a_running_job_is_right_after_a_reload_and_a_lost_connection(page, stage, expected_errors):
    expected_errors.append("ERR_INTERNET_DISCONNECTED")
    attempt = stage.start()
    page.goto(f"{stage.url}/ui/jobs/{attempt.job_id}")
    attempt.record(StageStarted(stage="resolve"))
    for done in (10, 45):
        attempt.record(Download(file="weights", done_bytes=done * 10**6, total_bytes=90 * 10**6))
        expect(page.locator("#transfer")).to_contain_text(f"{done}.0 MB of 90.0 MB")
    page.reload()
    expect(page.locator("#transfer")).to_contain_text("45.0 MB of 90.0 MB")
    button(page, "Cancel").focus()

    page.context.set_offline(True)
    expect(page.locator("#offline")).to_be_visible()
    attempt.record(StageFinished(stage="resolve", seconds=4.2))
    attempt.record(StageStarted(stage="export"))
    for line in range(60):
        attempt.record(Log(message=f"line {line}."))
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("#stages .done")).to_have_text("Resolve 4.2 s")
    expect(page.locator("#stages .running")).to_contain_text("Export")
    expect(page.locator("#log .info span")).to_have_text([f"line {n}." for n in range(60)])
    expect(page.get_by_text("line 59.")).to_be_in_viewport()
    expect(button(page, "Cancel")).to_be_focused()

    stage.succeed(attempt, a_report())
    expect(page.locator("#sentence")).to_have_text(
        "The optimized model runs 1.50\N{MULTIPLICATION SIGN} faster than the plain export, "
        "is 25.0% smaller, and matches PyTorch to 2.0e-6."
    )
    expect(page.locator("#attention")).to_contain_text("Not fused: Its scores are capped")
    expect(page.locator("#attention .map .fused")).to_have_count(2)


def test_the_list_is_searched_filtered_and_acted_on(page, stage):
    done, running = stage.succeeded("listed/done"), stage.start("listed/running").job_id
    rows = page.locator("#jobs tbody tr")
    page.goto(stage.url)
    page.keyboard.press("/")
    page.keyboard.type("LISTED/")
    expect(page).to_have_url(re.compile("q=LISTED%2F"))
    expect(rows).to_have_count(2)
    page.get_by_label("Show").select_option("Active")
    expect(rows).to_have_count(1)
    button(rows, "Cancel").click()
    button(page, "Cancel the job").click()
    expect(page.get_by_text("No job matches")).to_be_visible()
    assert stage.service.job(running)["status"] == "cancelled"

    page.get_by_label("Show").select_option("All")
    for answer in ("Keep it", "Delete the job"):
        assert stage.service.job(done)["status"] == "succeeded"
        button(page.locator(f"#job-{done}"), "Delete").click()
        button(page, answer).click()
    expect(rows).to_have_count(1)
    assert stage.service.job(done)["code"] == "job_not_found"
    button(rows, "Run again").click()
    assert stage.service.job(job_shown(page))["status"] == "queued"


def test_two_jobs_are_ticked_while_the_list_changes_and_compared(page, stage):
    old = stage.succeeded("pair/model", a_report(1.0, 80_000_000, "a" * 40))
    new = stage.succeeded("pair/model", a_report(2.0, 60_000_000, "b" * 40))
    page.goto(f"{stage.url}/?q=pair/")
    for job_id in (old, new):
        page.get_by_label(f"Compare job {job_id[:8]}").check()
    expect(page.locator(f"#job-{stage.service.submit('pair/later')}")).to_be_visible()
    button(page, "Compare").click()
    expect(page.locator("#latency .gain b")).to_have_text("2.00\N{MULTIPLICATION SIGN}")
    expect(page.locator("#sides")).to_contain_text("60.0 MB (\N{MINUS SIGN}25.0%)")

    page.get_by_role("link", name="Models").click()
    page.get_by_role("link", name="pair/model").click()
    earlier, later = (dot.bounding_box() for dot in page.locator("#speed circle").all())
    assert later["x"] > earlier["x"] and later["y"] < earlier["y"]


def test_a_failed_job_says_what_to_try_and_is_edited_by_keyboard(page, stage):
    stage.failed("missing_head", "The checkpoint has no head.", model_id="keys/model")
    page.goto(f"{stage.url}/?q=keys/")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("#failure")).to_contain_text("The checkpoint has no head.")
    expect(page.locator("#failure")).to_contain_text("choose the task")
    page.get_by_role("link", name="Edit the request").press("Enter")
    expect(page.get_by_label("Optimize a model")).to_have_value("keys/model")


def test_gates_show_their_verdicts_and_measured_values(page, stage):
    gates = {"min_speedup": 9.0, "min_fused_share": 0.5, "max_regression": 0.05}
    page.goto(f"{stage.url}/ui/jobs/{stage.succeeded('gated/model', gates=gates)}")
    expect(page.locator("#status")).to_have_text("Missed a gate")
    expect(page.locator("#gates .badge")).to_have_text(["Failed", "Passed", "Skipped"])
    expect(page.locator("#gates tbody tr").nth(1)).to_contain_text("50.0% 66.7%")


@pytest.mark.parametrize("width", [360, 1280])
def test_foreign_text_stays_text_and_no_page_is_wider_than_the_screen(page, tmp_path, width):
    folder = tmp_path / "<img src=x onerror=alert(1)>\"'"
    folder.mkdir()
    report = lowered(a_report(text=HOSTILE, cpu=HOSTILE), HOSTILE)
    page.set_viewport_size({"width": width, "height": 800})
    with staging(tmp_path, ONNXKILN_MODEL_ROOTS=tmp_path) as stage:
        attempt = stage.start(str(folder), workloads=[{"name": HOSTILE[:64], "lengths": [1]}])
        page.goto(f"{stage.url}/ui/jobs/{attempt.job_id}")
        attempt.record(Log(message=HOSTILE))
        attempt.record(Download(file=HOSTILE, done_bytes=1, total_bytes=None))
        expect(page.locator("#transfer")).to_contain_text(HOSTILE)
        expect(page.locator("#log")).to_contain_text(HOSTILE)
        done = stage.succeed(attempt, report)
        expect(page.locator("#usage")).to_have_text(HOSTILE)
        failed = stage.failed("parity_failed", HOSTILE, a_report(text=HOSTILE, error=0.5))
        inexact = stage.failed("accuracy_failed", HOSTILE, missed(report, HOSTILE))
        for path in (
            *("/", f"/?edit={done}", f"/?q={HOSTILE}", f"/?model={HOSTILE}"),
            *(f"/ui/jobs/{done}", f"/ui/jobs/{failed}", f"/ui/compare?job={done}&job={failed}"),
            *("/ui/history", f"/ui/history?model={folder}", f"/ui/jobs/{inexact}", "/ui/workers"),
        ):
            page.goto(stage.url + path)
            page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
            assert page.locator("main img, main script").count() == 0, path
            assert page.evaluate("document.documentElement.scrollWidth") == width, path
        page.close()


def test_the_theme_follows_the_system_until_it_is_chosen(page, stage):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search("[0-9]+", colour)[0]) < 128

    page.emulate_media(color_scheme="dark")
    page.goto(stage.url)
    assert is_dark()
    button(page, "Switch between light and dark").click()
    page.reload()
    assert not is_dark()


def test_a_key_signs_in_for_as_long_as_the_cookie_lasts(page, tmp_path, expected_errors):
    expected_errors.append("401")
    with staging(tmp_path, key="the-key", ONNXKILN_API_KEYS="the-key") as stage:
        address = f"{stage.url}/ui/jobs/{stage.start().job_id}"

        def sign_in(key):
            page.get_by_label("API key").fill(key)
            button(page, "Sign in").click()

        page.goto(address)
        sign_in("a guess")
        expect(page.get_by_role("alert")).to_have_text("This key is not valid.")
        sign_in("the-key")
        expect(page).to_have_url(address)
        assert page.evaluate("document.cookie") == ""
        expect(page.locator("#command")).to_contain_text("Bearer $ONNXKILN_API_KEY")

        page.context.clear_cookies()
        sign_in("the-key")  # The open page has noticed by itself.
        expect(page).to_have_url(address)
        page.set_viewport_size({"width": 360, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        button(page, "Sign out").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert page.context.cookies() == []


def test_a_page_on_another_port_cannot_post_the_form(page, stage, tmp_path, expected_errors):
    expected_errors.append("403")
    (tmp_path / "index.html").write_text(
        f'<link rel=icon href="data:,"><form method=post action="{stage.url}/">'
        "<button name=model_id value=other/site>Go</button></form>"
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    button(page, "Go").click()
    expect(page.get_by_text("A page of another site sent this request.")).to_be_visible()
    assert stage.service.http.get("/jobs", params={"q": "other/site"}).json()["jobs"] == []


def test_a_callback_is_followed_until_it_is_delivered(page, tmp_path):
    answers = [500, 204]

    class Receiver(SimpleHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(answers.pop(0))
            self.end_headers()

    secret = "whsec_" + "a" * 32
    variables = {"ONNXKILN_CALLBACK_SECRET": secret, "ONNXKILN_CALLBACK_HOSTS": "127.0.0.1"}
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver,
        serving(tmp_path, **variables, **SCRIPTED) as service,
    ):
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        target = f"http://127.0.0.1:{receiver.server_port}/done"
        job_id = service.submit("test/works", callback_url=target)
        page.set_viewport_size({"width": 360, "height": 800})
        page.goto(str(service.http.base_url.join(f"/ui/jobs/{job_id}")))
        expect(page.locator("#deliveries")).to_contain_text("Callback Delivered 2")
        expect(page.locator("#deliveries")).to_contain_text(target)
        badge = page.locator("#deliveries .badge").bounding_box()
        assert badge["x"] + badge["width"] < 360
        receiver.shutdown()
        page.close()


def test_the_step_of_the_running_stage_is_live_and_stays_out_of_the_log(page, stage):
    attempt = stage.start()
    page.goto(f"{stage.url}/ui/jobs/{attempt.job_id}")
    attempt.record(StageStarted(stage="verify"))
    for number in (7, 8):
        step = Step(name="case", number=number, total=18)
        attempt.record(Log(message=str(step), step=step))
        attempt.record(Log(message=f'Remark {number}: "step": {{'))
        expect(page.locator("#stages .running #step")).to_have_text(f"case {number} of 18")
    expect(page.locator("#log")).to_contain_text(re.compile("Remark 7.*Remark 8"))
    expect(page.locator("#log")).not_to_contain_text("of 18")
    attempt.record(StageFinished(stage="verify", seconds=1))
    attempt.record(StageStarted(stage="benchmark"))
    expect(page.locator("#stages .running")).to_contain_text("Benchmark")
    expect(page.locator("#step")).to_have_count(0)
    assert not [e for e in notable_events(stage.home.engine, attempt.job_id) if "7 of 18" in str(e)]


def test_the_reference_shows_every_route_and_calls_one_for_whoever_signed_in(page, tmp_path):
    with staging(tmp_path, key="a-key", ONNXKILN_API_KEYS="a-key") as stage:
        page.goto(f"{stage.url}/docs")
        page.locator("[name=key]").fill("a-key")
        page.keyboard.press("Enter")
        expect(page).to_have_url(f"{stage.url}/docs")
        for path in stage.service.http.get("/openapi.json").json()["paths"]:
            expect(page.locator(f'[data-path="{path}"]').first).to_be_visible()
        page.locator('[data-path="/optimize"]').click()
        button(page, "Try it out").click()
        button(page, "Execute").click()
        expect(page.locator(".live-responses-table .response-col_status").last).to_have_text("202")
        page.close()


def test_an_uploaded_model_starts_a_job_that_curl_and_run_again_repeat(page, stage, tmp_path):
    for name in ("mine.onnx", "mine.onnx_data"):
        (tmp_path / name).write_bytes(name.encode())
    np.savez(tmp_path / "inputs.npz", x=np.ones((2, 3), "float32"))
    page.goto(stage.url)
    page.get_by_label("Or upload an ONNX model").set_input_files(sorted(tmp_path.glob("mine.*")))
    expect(page.locator("#model-state")).to_have_text("Uploaded 2 files.")
    for fold in ("Options", "The same request as curl"):
        page.get_by_text(fold, exact=True).click()
    page.get_by_label("Or upload files").set_input_files(tmp_path / "inputs.npz")
    page.get_by_label("ONNX file").fill("mine.onnx")
    page.get_by_label("Run it even if").check()
    page.get_by_label("Skip the benchmark").check()
    expect(page.locator("#command")).to_contain_text('"benchmark": false')
    command = page.locator("#command").text_content()
    by_curl = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path))["request"]
    button(page, "Optimize").click()
    first = job_shown(page)
    assert stage.service.job(first)["request"] == by_curl
    assert (by_curl["onnx_file"], by_curl["benchmark"]) == ("mine.onnx", False)
    assert stage.service.http.get(f"/models/{by_curl['model_id']}").json()["count"] == 2
    assert stage.service.http.get(f"/samples/{by_curl['samples']}").json()["kind"] == "tensors"

    stage.succeed(stage.take(first), of_a_graph(a_report(), timed=False))
    expect(page.locator("#sentence")).to_have_text(
        "The optimized model matches the input graph to 2.0e-6."
    )
    button(page, "Run again").click()
    expect(page.locator("#queue")).to_be_visible()
    assert job_shown(page) != first and stage.service.job(job_shown(page))["request"] == by_curl


def test_a_model_that_is_refused_says_why_and_leaves_no_id(page, tmp_path, expected_errors):
    expected_errors.append("status of 422")
    with staging(tmp_path, ONNXKILN_MAX_UPLOAD_BYTES="20kB") as stage:
        page.goto(f"{stage.url}/?model=test/model")
        for name, size, cause in (("a.onnx", 30_000, "20,000 bytes"), ("a.txt", 9, "no .onnx")):
            file = {"name": name, "mimeType": "application/octet-stream", "buffer": bytes(size)}
            page.get_by_label("Or upload an ONNX model").set_input_files(file)
            expect(page.locator("#model-state")).to_contain_text(cause)
            expect(page.get_by_label("Optimize a model")).to_have_value("")
        page.close()
