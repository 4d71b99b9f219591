import os
import re
from pathlib import Path

import pytest

from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.settings import (
    PIPELINE_VARIABLES,
    Settings,
    load_settings,
    unknown_variables,
    variable,
)


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ONNXKILN_")]:
        monkeypatch.delenv(name)


def test_lists_are_split_and_paths_made_absolute(monkeypatch, tmp_path):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXKILN_HOME", "data")
    monkeypatch.setenv("ONNXKILN_API_KEYS", " first, 12345 ,")
    monkeypatch.setenv("ONNXKILN_MODEL_ROOTS", f"a,{tmp_path}:a/..")
    settings = load_settings()
    assert settings.home == tmp_path / "data"
    assert [key.get_secret_value() for key in settings.api_keys] == ["first", "12345"]
    assert settings.model_roots == (tmp_path / "a", tmp_path, tmp_path)
    assert "12345" not in repr(settings.api_keys)


def test_an_empty_variable_is_unset(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    for name in ("HOME", "API_KEYS", "MODEL_ROOTS"):
        monkeypatch.setenv(f"ONNXKILN_{name}", "")
    settings = load_settings()
    assert (settings.home, settings.api_keys, settings.model_roots) == (
        tmp_path / "onnxkiln",
        (),
        (),
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ONNXKILN_API_KEYS", " , "),
        ("ONNXKILN_WEBHOOK_SECRET_GITHUB", "  "),
        ("ONNXKILN_WEBHOOK_SECRET_CI", "secret-one"),
        ("ONNXKILN_CALLBACK_SECRET", "whsec_secret-one"),
        ("ONNXKILN_CALLBACK_SECRET", "whsec_"),
        ("ONNXKILN_GITHUB_TOKEN", "secret-one\nsecret-two"),
        ("ONNXKILN_PUBLISH_TOKEN", "secret-one secret-two"),
        ("ONNXKILN_PUBLISH_REPOSITORIES", "acme/b,*/b"),
        ("ONNXKILN_PUBLISH_REPOSITORIES", "acme"),
        ("ONNXKILN_CALLBACK_HOSTS", "https://ci.example.com"),
        ("ONNXKILN_ALLOWED_HOSTS", "kiln.example.com:8000"),
        ("ONNXKILN_PUBLIC_URL", "https://me:secret-one@kiln.example.com"),
        ("ONNXKILN_API_KEYS", "secret-one secret-two"),
        ("ONNXKILN_MODEL_ROOTS", "no-such-folder"),
        ("ONNXKILN_JOB_TIMEOUT_SECONDS", "0"),
        ("ONNXKILN_JOB_TIMEOUT_SECONDS", "2h"),
        ("ONNXKILN_DATABASE_URL", "mysql://me:secret-one@db/kiln"),
        ("ONNXKILN_STORAGE_URL", "s3://me:secret-one@bucket"),
        ("ONNXKILN_STORAGE_URL", "/a/folder"),
        ("ONNXKILN_MAX_MODEL_BYTES", "large"),
        ("ONNXKILN_MAX_REQUEST_BYTES", "0"),
        ("ONNXKILN_JOB_MEMORY_BYTES", "-1"),
        ("ONNXKILN_MAX_WORKLOADS", "33"),
        ("ONNXKILN_ARTIFACT_RETENTION_DAYS", "nan"),
        ("ONNXKILN_LOG_FORMAT", "xml"),
    ],
)
def test_a_wrong_setting_is_named_and_a_key_never_shown(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(KilnError, match=name) as caught:
        load_settings()
    assert "secret-one" not in caught.value.message


@pytest.mark.parametrize(
    ("text", "size"), [("1500", 1500), ("20GB", 20 * 10**9), ("1.5 MiB", 3 << 19)]
)
def test_a_size_may_have_a_unit(monkeypatch, text, size):
    monkeypatch.setenv("ONNXKILN_MAX_MODEL_BYTES", text)
    assert load_settings().max_model_bytes == size


def test_the_page_on_operating_names_every_setting_and_no_other():
    page = (Path(__file__).parents[3] / "docs/operating.md").read_text()
    named = set(re.findall(r"ONNXKILN_[A-Z_]+", page))
    assert named == {*map(variable, Settings.model_fields), *PIPELINE_VARIABLES}


def test_a_misspelt_setting_is_noticed(monkeypatch):
    for name in ("ONNXKILN_APIKEYS", "ONNXKILN_HOME", "ONNXKILN_BENCHMARK_LOCK"):
        monkeypatch.setenv(name, "x")
    assert unknown_variables() == ["ONNXKILN_APIKEYS"]


@pytest.mark.parametrize("inbound", ["WEBHOOK_SECRET_CI", "WEBHOOK_SECRET_GITLAB", "API_KEYS"])
def test_the_callback_secret_is_never_also_accepted_inbound(monkeypatch, inbound):
    monkeypatch.setenv(f"ONNXKILN_{inbound}", "whsec_c2hhcmVkIGtleQ")
    monkeypatch.setenv("ONNXKILN_CALLBACK_SECRET", "whsec_c2hhcmVkIGtleQ==\n")
    with pytest.raises(KilnError, match="a value of its own"):
        load_settings()
