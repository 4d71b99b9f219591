"""Checkpoints saved by the real transformers 5, which pip installs into a temporary folder."""

import os
import subprocess
import sys

import pytest
import torch

from tests.checkpoints import optimized, resolved
from tests.zoo.snapshot import VARIANTS, observe

pytestmark = pytest.mark.wide

TRANSFORMERS_5 = "transformers==5.27.1"


@pytest.fixture(scope="module")
def saved(tmp_path_factory, pytestconfig):
    library, folder = tmp_path_factory.mktemp("transformers5"), tmp_path_factory.mktemp("saved")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--target", library, TRANSFORMERS_5], check=True)
    subprocess.run(
        [sys.executable, "-m", "tests.zoo.snapshot", folder],
        env=os.environ | {"PYTHONPATH": str(library)},
        cwd=pytestconfig.rootpath,
        check=True,
    )
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_outputs_and_token_ids_are_those_of_version_5(saved, variant, tmp_path):
    checkpoint = resolved(saved / variant, tmp_path)
    assert "transformers 5" in " ".join(checkpoint.notes)
    source = checkpoint.load()
    ours = observe(VARIANTS[variant][0], source.model, source.tokenizer)
    torch.testing.assert_close(ours, torch.load(saved / f"{variant}.pt"), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "flan-t5", "whisper", "vit"])
def test_the_packaged_folder_works_under_version_4(saved, name, tmp_path):
    _, report = optimized(saved / name, tmp_path)
    assert report.parity.passed and report.dropped_passes == []
