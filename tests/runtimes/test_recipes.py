"""The recipes of docs/deploying.md that embed in Python, run as they stand."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from onnxkiln_workers.pipeline.runtime import libraries
from onnxkiln_workers.pipeline.runtime.other_runtimes import openvino
from tests.checkpoints import optimized
from tests.zoo import save_model

pytestmark = pytest.mark.wide

PAGE = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
FASTEMBED = "fastembed==0.10.0", "loguru==0.8.0", "mmh3==5.3.2", "py-rust-stemmers==0.1.8"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    home = tmp_path_factory.mktemp("source")
    encoder = modules.Transformer(str(save_model("bert", home / "bert", task="feature-extraction")))
    model = SentenceTransformer(modules=[encoder, modules.Pooling(64), modules.Normalize()])
    model.save(str(home / "model"))
    return home / "model", model.encode(["the kiln was lit at dawn", "clay"])


def recipe(title):
    return re.search(rf"### {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]


def embeddings_apart(title, library, home):
    code = f"{recipe(title)}\nimport numpy; numpy.save('found.npy', embeddings)"
    variables = libraries.variables_with(library)
    subprocess.run([sys.executable, "-c", code], cwd=home, env=variables, check=True)
    return np.load(home / "found.npy")


def test_sentence_transformers_and_fastembed_give_the_sources_embeddings(
    source, tmp_path, monkeypatch
):
    optimized(source[0], tmp_path)[0].rename(tmp_path / "minilm")
    monkeypatch.chdir(tmp_path)
    exec(recipe("sentence-transformers"), names := {})
    np.testing.assert_allclose(names["embeddings"], source[1], atol=1e-5)
    found = embeddings_apart(
        "fastembed", libraries.installed("fastembed-0.10", FASTEMBED), tmp_path
    )
    np.testing.assert_allclose(found, source[1], atol=1e-5)


def test_openvino_gives_the_sources_embeddings(source, tmp_path):
    artifact, report = optimized(source[0], tmp_path, target="onnx")
    assert (report.target.checks[-1].runtime, report.target.checks[-1].passed) == (
        openvino().name,
        True,
    )
    artifact.rename(tmp_path / "minilm")
    found = embeddings_apart("OpenVINO", openvino().folder, tmp_path)
    np.testing.assert_allclose(found, source[1], atol=1e-5)
