"""From a model's id to its artifact, with a browser and nothing else."""

import hashlib
import json
import re
import subprocess
import sys
import zipfile

import pytest
from playwright.sync_api import expect

from tests.service.processes import PATIENCE_SECONDS, serving
from tests.zoo import save_model

pytestmark = pytest.mark.wide


def test_a_model_becomes_a_download_a_graph_and_a_snippet_that_runs(page, tmp_path):
    model = save_model("bert", tmp_path / "models" / "tiny bert")
    with serving(tmp_path, ONNXKILN_MODEL_ROOTS=model.parent) as service:
        page.goto(str(service.http.base_url))
        page.get_by_text("Options", exact=True).click()
        page.get_by_label("Workloads").fill("pair: 77, 4, 4, 4, 4, 4")
        page.get_by_label("Precision").select_option("auto")
        samples = tmp_path / "samples.txt"
        samples.write_text("".join(f"The kiln was lit {n} times.\n" for n in range(24)))
        page.get_by_label("Or upload files").set_input_files(samples)
        page.get_by_label("Optimize a model").fill(str(model))
        page.keyboard.press("Enter")
        expect(page.locator("#status")).to_have_text("Succeeded", timeout=2000 * PATIENCE_SECONDS)
        expect(page.locator("#accuracy")).to_contain_text("supplied samples")
        expect(page.locator("#candidates svg .delivered")).to_have_count(1)
        expect(page.locator("#stages .done")).to_have_count(6)
        expect(page.locator("#latency .latency")).to_contain_text("pair")

        with page.expect_download() as download:
            page.get_by_role("link", name="Download", exact=True).click()
        with zipfile.ZipFile(download.value.path()) as archive:
            report = json.loads(archive.read("report.json"))
            assert b"delivered" in archive.read("candidates.svg")
            for file in report["files"]:
                assert hashlib.sha256(archive.read(file["path"])).hexdigest() == file["sha256"]
        blocks = len(report["graphs"][0]["attention"])
        assert page.locator("#attention .map .fused").count() == blocks > 0

        fetch, usage = (page.locator(name).text_content() for name in ("#fetch", "#usage"))
        script = f'set -e\n{fetch}\n"$0" -c "$1"'
        assert subprocess.check_output(["sh", "-c", script, sys.executable, usage], cwd=tmp_path)

        page.clock.set_system_time("2040-01-01")  # An old Netron would demand an update.
        page.get_by_role("link", name="View graph").click()
        netron = page.frame_locator("iframe")
        expect(netron.locator("body.default")).to_be_attached()  # It has been laid out.
        # Attention that skips padding lies inside an If, unless the benchmark drops that pass.
        fused = netron.locator("#canvas .node-item").filter(has_text=re.compile("^(Attention|If)"))
        expect(fused).to_have_count(blocks)
        fused.first.click()
        names = "|".join(re.escape(block["name"]) for block in report["graphs"][0]["attention"])
        expect(netron.locator("#sidebar")).to_contain_text("ai.onnx v23")
        expect(netron.locator("#sidebar")).to_contain_text(re.compile(names))
        netron.locator("#sidebar-closebutton").click()
        assert page.context.cookies() == []
        page.close()
