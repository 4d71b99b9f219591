import json
import subprocess
import sys

import pytest

from onnxkiln_workers.jobs.worker.environment import hide_secrets, hide_tokens
from tests.service.processes import environment

PROGRAM = """
import logging, threading, warnings
from onnxkiln_workers.jobs.logs import job_context, start_logging
start_logging()
with job_context("job-1"):
    logging.getLogger("a.library").warning("two\\nlines with p@ss/word-1")
logging.getLogger("onnxkiln_workers").info("between jobs")
logging.getLogger("onnxkiln_workers").info("one line", extra={"job_id": "job-2"})
warnings.warn("an-aws-secret-key")
thread = threading.Thread(target=int, args=["an-aws-secret-key"])
thread.start()
thread.join()
raise OSError("postgresql://kiln:p%40ss%2Fword-1@db/kiln")
"""
SECRETS = {
    "ONNXKILN_DATABASE_URL": "postgresql://kiln:p%40ss%2Fword-1@db/kiln",
    "AWS_SECRET_ACCESS_KEY": "an-aws-secret-key",
}


def log_of_the_program(**variables):
    command, env = [sys.executable, "-c", PROGRAM], environment(**SECRETS, **variables)
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 1
    assert "word-1" not in result.stderr
    assert "aws-secret" not in result.stderr
    return result.stderr


def test_every_record_is_one_line_of_json_also_of_what_nobody_caught():
    lines = [json.loads(line) for line in log_of_the_program().splitlines()]
    assert [line.get("job_id") for line in lines] == ["job-1", None, "job-2", None, None, None]
    assert (lines[0]["level"], lines[0]["message"]) == ("warning", "two\nlines with [hidden]")
    assert lines[-1]["traceback"].endswith("OSError: postgresql://[hidden]@db/kiln")


def test_the_text_format_names_the_job_too():
    assert "WARNING [job-1] two\nlines" in log_of_the_program(ONNXKILN_LOG_FORMAT="text")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://me:a@b@proxy:3128/", "http://[hidden]@proxy:3128/"),
        ("https://hf_token@hf.co/a/b", "https://[hidden]@hf.co/a/b"),
        ("GET /z?X-Amz-Signature=ab12&part=1", "GET /z?X-Amz-Signature=[hidden]&part=1"),
        ("postgresql://db/kiln?password=pw", "postgresql://db/kiln?password=[hidden]"),
        ("http://127.0.0.1:8000/a@b and me@example.com", None),
    ],
)
def test_the_credentials_in_any_url_are_hidden(text, shown):
    assert hide_secrets(text) == (shown or text)


def test_a_password_that_the_child_never_had_does_not_garble_its_messages(monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "optimize")
    monkeypatch.setenv("HF_TOKEN_PATH", "/run/secrets/hub")
    monkeypatch.setenv("HTTPS_PROXY", "http://me:the-proxys-one@127.0.0.1:1")
    said = '{"stage": "optimize", "message": "/run/secrets/hub %s"}'
    assert hide_tokens(said % "the-proxys-one") == said % "[hidden]"


@pytest.mark.parametrize(("key_id", "shown"), [("onnxkiln", "onnxkiln"), ("A1" * 10, "[hidden]")])
def test_a_keys_id_is_hidden_unless_it_is_a_mere_name(monkeypatch, key_id, shown):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_id)
    assert hide_secrets(key_id) == shown


@pytest.mark.parametrize("hide", [hide_secrets, hide_tokens])
def test_a_hub_token_that_is_only_in_its_file_is_hidden(tmp_path, monkeypatch, hide):
    monkeypatch.setattr("huggingface_hub.constants.HF_TOKEN_PATH", str(tmp_path / "token"))
    assert hide("Bearer hf_savedbylogin.") == "Bearer hf_savedbylogin."
    (tmp_path / "token").write_text("hf_savedbylogin\n")
    assert hide("Bearer hf_savedbylogin.") == "Bearer [hidden]."
