"""Requests generated from our OpenAPI document get no 5xx.

Nothing that is generated can cause a connection elsewhere: without a callback secret every
callback URL is refused, the Hub is a mock, and no folder is allowed as a model.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mock_hub import serve_hub
from tests.service.processes import SCRIPTED, environment, serving

pytestmark = pytest.mark.wide

KEY = "the-only-key"
# With these, generated bodies get past the proof and reach the parsers.
HEADERS = ("Authorization: Bearer " + KEY, "X-Webhook-Secret: hub", "X-Gitlab-Token: gitlab")
SETTINGS = {
    "ONNXKILN_API_KEYS": KEY,
    "ONNXKILN_WEBHOOK_SECRET_HUGGINGFACE": "hub",
    "ONNXKILN_WEBHOOK_SECRET_GITLAB": "gitlab",
    "ONNXKILN_WEBHOOK_SECRET_GITHUB": "github",
}
CHECKS = "not_a_server_error,status_code_conformance,response_schema_conformance"


def generate_requests(service, folder, *options, config=""):
    (folder / "schemathesis.toml").write_text(config)
    result = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run"),
            str(service.http.base_url.join("/openapi.json")),
            *(f"--header={header}" for header in HEADERS),
            *(f"--checks={CHECKS}", "--seed=1", "--max-examples=25", "--no-shrink"),
            *("--max-redirects=0", "--request-timeout=120", "--suppress-health-check=all"),
            *("--generation-database=none", "--no-color", *options),
        ],
        cwd=folder,
        env=environment(no_proxy="127.0.0.1"),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert not re.search(r'HTTP/1.1\\?" 5\d\d', service.log.read_text())
    return int(re.search(r"(\d+) generated", result.stdout)[1])


def test_no_generated_request_is_a_server_error(tmp_path, backend):
    with serve_hub() as hub:
        variables = backend.variables | SETTINGS | SCRIPTED | {"HF_ENDPOINT": hub.url}
        with serving(tmp_path, key=KEY, **variables) as service:
            job = service.ended(service.submit("test/measured"))
            # No generated id names a job, so these routes get a real one.
            its_routes = ("--include-path-regex=^/jobs/", "--exclude-method=DELETE")
            named = f'[parameters]\n"path.id" = "{job["id"]}"\n'
            assert generate_requests(service, tmp_path, *its_routes, config=named) > 20

        # Without a worker the generated jobs cost nothing, but their events would never end.
        with serving(tmp_path, "--workers=0", key=KEY, **variables) as service:
            assert generate_requests(service, tmp_path, "--exclude-path-regex=/events$") > 500
            assert len(service.http.get("/jobs").json()["jobs"]) > 1
