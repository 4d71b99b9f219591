"""The submit form in Chromium: what was typed is neither lost, nor changed, nor sent twice."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from onnxkiln.dashboard.pages.home import PAGE_SIZE
from tests.service.dashboard.staged import staging
from tests.service.dashboard.test_browser import button, job_shown

pytestmark = pytest.mark.wide

KEY = "the-key"
TEXTS = {"name": "mine.txt", "mimeType": "text/plain", "buffer": b"One.\nTwo.\n"}
TYPED = {"Optimize a model": "draft/model", "Minimum speed-up": "1.3", "Workloads": "mine: 7, 3"}


def open_form(page, address):
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")


def type_draft(page):
    for label, text in TYPED.items():
        page.get_by_label(label).fill(text)
    page.get_by_label("expand-removal").uncheck()
    page.get_by_label("Or upload files").set_input_files(TEXTS)


def expect_draft(page, with_file=True):
    for label, text in TYPED.items():
        expect(page.get_by_label(label)).to_have_value(text)
        expect(page.get_by_label(label)).to_be_visible()
    expect(page.get_by_label("expand-removal")).not_to_be_checked()
    if with_file:
        expect(page.get_by_label("Or upload files")).to_have_value(re.compile("mine.txt"))
    else:
        expect(page.locator("#restored")).to_contain_text("the samples (mine.txt)")


def jobs_of(stage, model_id):
    return stage.service.http.get("/jobs", params={"q": model_id}).json()["jobs"]


def test_a_mistake_in_any_field_is_shown_as_it_is_typed_and_there_is_no_command(page, stage):
    open_form(page, stage.url)
    copy = button(page, "Copy the curl command")
    for label, text, words in (
        ("Minimum speed-up", "9x", "Enter a number such as 1.2."),
        ("Maximum latency", "1,024", "thousands without a comma"),
        ("Workloads", "long: 1,024", "Write '1024' for one, or '1, 24' for two rows."),
        ("Workloads", "a: 8\n\nb: 0", "Row 1 in line 3 should be greater"),
        ("Callback URL", "https://ci.example/", "Leave “Callback URL” out"),
        ("Optimize a model", "/not/allowed", "ONNXKILN_MODEL_ROOTS"),
    ):
        field = page.get_by_label(label)
        field.fill(text)
        expect(field).to_have_accessible_description(re.compile(re.escape(words)))
        expect(page.locator("#command")).to_be_empty()
        expect(copy).to_be_hidden()
        field.clear()
    expect(copy).to_be_enabled()
    expect(page.locator("[aria-invalid], .mistake:visible")).to_have_count(0)


def test_a_command_that_is_behind_the_form_cannot_be_copied(page, stage, expected_errors):
    expected_errors.append("ERR_FAILED")
    open_form(page, stage.url)
    held = []
    page.route("**/ui/command", lambda route: held.append(route), times=1)
    with page.expect_request("**/ui/command"):
        page.get_by_label("Minimum speed-up").fill("9")
    expect(button(page, "Copy the curl command")).to_be_disabled()
    held[0].abort()
    expect(page.locator("#command")).to_contain_text('"min_speedup": 9')


def test_the_names_of_workloads_are_offered_and_a_misspelt_one_is_marked(page, stage):
    def offered():
        return field.evaluate("field => [...field.list.options].map(option => option.value)")

    open_form(page, f"{stage.url}/?model=judged/model")
    field = page.get_by_label("Judge speed on")
    assert "padded-batch" in offered()
    page.get_by_label("Minimum speed-up").fill("1.1")
    field.fill("paded-batch")
    button(page, "Optimize").click()
    expect(field).to_be_focused()
    expect(field).to_be_in_viewport()
    expect(field).to_have_accessible_description(re.compile("^Judge speed on: .*'padded-batch'"))
    page.get_by_label("Workloads").fill("short: 8\nlong: 99")
    expect(field).to_have_accessible_description(re.compile("The workloads are: short, long"))
    assert offered() == ["short", "long"] and jobs_of(stage, "judged/model") == []


def test_the_text_column_and_undecided_gates_reach_the_job_as_by_curl(page, stage, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("@left,right\nOne of these.,Two of those.\nThree more.,Four at last.\n")
    open_form(page, f"{stage.url}/?model=column/model")
    picker = page.get_by_label("Or upload files")
    picker.set_input_files(table)
    page.get_by_label("Text column").fill("middle")
    page.get_by_label("Minimum speed-up").fill("1.1")
    page.get_by_label("Fail a gate that noise").check()
    button(page, "Optimize").click()
    expect(picker).to_have_accessible_description(re.compile("'middle'"))
    expect(page.locator("#restored")).to_contain_text("the samples (table.csv)")
    picker.set_input_files(table)
    page.get_by_label("Text column").fill("@left")
    expect(page.locator("#command")).to_contain_text("text_column=@left")
    command = page.locator("#command").text_content()
    by_curl = json.loads(subprocess.check_output(["sh", "-c", command], cwd=tmp_path))["request"]
    button(page, "Optimize").click()
    assert stage.service.job(job_shown(page))["request"] == by_curl
    assert (by_curl["text_column"], by_curl["gates"]["fail_undecided"]) == ("@left", True)


def test_cancelling_deleting_and_paging_leave_the_form_as_it_is(page, stage):
    ids = [stage.service.submit(f"many/model-{n}") for n in range(PAGE_SIZE + 1)]
    open_form(page, f"{stage.url}/?q=many/")
    type_draft(page)
    page.get_by_role("link", name="Older").click()
    row = page.locator(f"#job-{ids[0]}")
    for action in ("Cancel", "Delete"):
        button(row, action).click()
        button(page, f"{action} the job").click()
    page.get_by_role("link", name="Show all jobs").click()
    expect(page.get_by_label("Search jobs")).to_have_value("")
    page.go_back()
    expect(page.get_by_label("Search jobs")).to_have_value("many/")
    page.get_by_role("link", name="Newest").click()
    expect(page.locator("#jobs tbody tr")).to_have_count(PAGE_SIZE)
    expect_draft(page)


def test_a_draft_outlives_its_page_without_its_secrets_until_it_starts_a_job(page, stage):
    open_form(page, stage.url)
    type_draft(page)
    page.get_by_label("Callback URL").fill("https://ci.example/hush")
    page.get_by_label("Publish to the Hub").fill("https://me:hush@hub.example/a/b")
    page.get_by_role("link", name="Workers").click()
    stored = page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert "draft/model" in stored and "hush" not in stored
    page.get_by_role("link", name="Jobs").click()
    expect_draft(page, with_file=False)
    expect(page.locator("#restored")).to_contain_text("“Callback URL”")
    expect(page.locator("#command")).to_contain_text('"min_speedup": 1.3')

    page.get_by_label("Or upload files").set_input_files(TEXTS)
    page.get_by_label("Revision").fill("two words")
    button(page, "Optimize").click()
    expect(page.get_by_label("Revision")).to_be_focused()
    page.goto(stage.url)
    expect(page.get_by_label("Use the 2 samples already uploaded")).to_be_checked()
    page.get_by_label("Revision").clear()
    button(page, "Optimize").click()
    request = stage.service.job(job_shown(page))["request"]
    assert request["samples"] and request["passes"]["skip"] == ["expand-removal"]
    page.wait_for_load_state()
    page.goto(stage.url)
    expect(page.get_by_label("Optimize a model")).to_have_value("")

    page.get_by_label("Optimize a model").fill("un/wanted")
    page.reload()
    button(page, "Clear the form").click()
    expect(page.get_by_label("Optimize a model")).to_have_value("")


def test_deleting_the_job_that_is_being_edited_leaves_the_form(page, stage):
    job_id = stage.succeeded("edited/model", revision="v7")
    open_form(page, f"{stage.url}/?edit={job_id}")
    type_draft(page)
    stage.service.http.delete(f"/jobs/{job_id}")
    expect(page.locator(f"#job-{job_id}")).to_have_count(0)
    expect_draft(page)
    page.reload()
    expect_draft(page, with_file=False)
    expect(page.get_by_label("Revision")).to_have_value("v7")


def test_a_draft_survives_signing_out_and_an_example_takes_its_options(page, tmp_path):
    def sign_in(tab):
        tab.get_by_label("API key").fill(KEY)
        button(tab, "Sign in").click()
        expect(button(tab, "Sign out")).to_be_visible()

    with staging(tmp_path, key=KEY, ONNXKILN_API_KEYS=KEY) as stage:
        other = page.context.new_page()
        other.goto(stage.url)
        sign_in(other)
        open_form(page, stage.url)
        type_draft(page)
        button(other, "Sign out").click()
        expect(page.locator("#live")).to_contain_text("You are signed out.")
        expect_draft(page)

        button(page, "Optimize").click()
        sign_in(page)
        expect_draft(page, with_file=False)
        assert KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
        page.get_by_label("Or upload files").set_input_files(TEXTS)
        page.get_by_role("button", name="distilgpt2").click()
        request = stage.service.job(job_shown(page))["request"]
        assert request["model_id"] == "distilbert/distilgpt2"
        assert request["samples"] and request["gates"]["min_speedup"] == 1.3
        page.close()
        other.close()


@pytest.mark.parametrize("name", ["Optimize", "Run again"])
def test_a_second_click_before_the_answer_starts_no_second_job(page, stage, name):
    model_id = f"clicked/{name[:3]}"
    stage.succeeded(model_id)
    page.goto(f"{stage.url}/?model={model_id}&q={model_id}")

    def lose_the_answer(route):
        route.fetch(max_redirects=0)
        route.fulfill(status=204)  # The browser stays on the page, as while it waits.

    page.route(re.compile(r"(/|/again)$"), lose_the_answer, times=1)
    with page.expect_response(lambda response: response.status == 204):
        button(page, name).click(no_wait_after=True)
    assert len(jobs_of(stage, model_id)) == 2
    button(page, name).click()
    assert job_shown(page) == jobs_of(stage, model_id)[0]["id"]
    assert len(jobs_of(stage, model_id)) == 2

    page.go_back()
    button(page, name).click()
    job_shown(page)
    assert len(jobs_of(stage, model_id)) == 3


def test_a_confirmed_delete_works_though_its_row_left_behind_the_dialog(page, stage):
    job_id = stage.succeeded("behind/model")
    page.goto(f"{stage.url}/?q=behind/")
    button(page, "Delete").click()
    for number in range(PAGE_SIZE):
        stage.service.submit(f"behind/newer-{number}")
    expect(page.locator(f"#job-{job_id}")).to_have_count(0)
    with page.expect_response("**/delete"):
        button(page, "Delete the job").click()
    assert stage.service.job(job_id)["code"] == "job_not_found"
