"""Tiny artifacts of each family, in each onnxruntime that the Makefile has put beside ours.

From its `min_onnxruntime` on, an artifact is right. Before, it does not load.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from onnxkiln_workers.passes.quantize.encoding import Format, encode
from onnxkiln_workers.passes.quantize.rewrite import quantize
from onnxkiln_workers.passes.quantize.weights import find_weights
from onnxkiln_workers.passes.releases import bar_wrong_releases, oldest_release, remove_bar
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.runner import GraphRunner
from onnxkiln_workers.pipeline.runtime.sessions import open_session
from onnxkiln_workers.targets import CPU
from tests.bundles import rewrite
from tests.runtimes import replay
from tests.workers.passes.experts import experts_feed, experts_graph
from tests.workers.passes.graphs import normal, parse
from tests.workers.passes.matrix import bundled

pytestmark = pytest.mark.wide

FORMATS = {"int8": Format(8, False), "int8 blocks": Format(8, True), "int4": Format(4, True)}
# A rounding that lands on the next integer moves the result by far more than one in fp32.
BOUND, QUANTIZED_BOUND = 1e-3, 0.1
# Architecture, attention, and the forms beside `optimize` in fp32.
FAMILIES = [
    ("bert", "sdpa", ["rewrite", "int8", "int4"]),
    ("bert", "eager", ["rewrite"]),
    ("modernbert", "sdpa", []),
    ("gpt2", "sdpa", ["int8 blocks", "int4"]),
    ("llama", "sdpa", ["rewrite", "int8", "int8 blocks", "int4"]),
    ("gpt_bigcode", "sdpa", []),
    ("gemma2", "eager", ["int8 blocks"]),
    ("bloom", "eager", []),
    ("bart", "sdpa", ["int8 blocks"]),
    ("t5", "eager", []),
    ("whisper", "sdpa", []),
    ("vit", "sdpa", ["int8"]),
    ("wav2vec2", "sdpa", []),
]
PRODUCT = "(float[b, s, 64] x) => (float[b, s, 48] y) <float[64, 48] W = {%s}> {y = MatMul(x, W)}"
SCAN = """(float[b, s, 16] x, float[b, 2, 8, 8] past, float[b, s, 2] g) => (float[b, s, 16] y) {
    y, present = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2, scale = 0.5,
        update_rule = "gated_delta"> (x, x, x, past, g, g)
}"""
IN_CI = {"1.20", "1.21", "1.23", "1.26"}
FOLDERS = sorted(Path(sys.prefix).glob("onnxruntime-1.*.?"))


def lower(source, target, form):
    remove_bar(model := load_graph(source))
    weights = (each for each in find_weights(model, CPU) if each.obstacle is None)
    quantize(model, {each: encode(each, FORMATS[form], None, None) for each in weights})
    bar_wrong_releases(model)
    save_graph(model, target)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of calls with this release's outputs, and each graph's oldest release."""
    home, floors = tmp_path_factory.mktemp("recorded"), {}

    def record(name, path, feeds, bound):
        session = open_session(path)
        calls = [(case, feed, session.run(None, feed)) for case, feed in feeds]
        (home / f"{name}.pickle").write_bytes(pickle.dumps((str(path), calls, bound)))
        floors[name] = oldest_release(load_graph(path))

    for name, attention, forms in FAMILIES:
        folder = home / f"{name}-{attention}"
        model = bundled(name, attention, folder)
        model.optimize(folder / "fp32")
        runner = GraphRunner(folder / "fp32", model.graphs, CPU)
        cases = [model.bundle.reference(key).case for key in model.bundle.manifest.cases]
        calls = [(case.name, call) for case in cases for call in runner.run(case)]
        for file in (graph.file for graph in model.graphs):
            feeds = [(case, call.feed) for case, call in calls if call.file == file]
            for form in ("fp32", *forms):
                (path := folder / form / file).parent.mkdir(exist_ok=True)
                if form == "rewrite":
                    rewrite(folder / "plain" / file, path)
                elif form != "fp32":
                    lower(folder / "fp32" / file, path, form)
                bound = QUANTIZED_BOUND if form in FORMATS else BOUND
                record(f"{name} {attention} {form} {path.stem}", path, feeds, bound)

    weights = ", ".join(map(str, normal(64 * 48)))
    (home / "product.onnx").write_bytes(parse(PRODUCT % weights).SerializeToString())
    lower(home / "product.onnx", home / "int8.onnx", "int8")
    feeds = [(f"{n} tokens", {"x": np.ones((3, n, 64), np.float32)}) for n in (0, 2)]
    record("a product in int8", home / "int8.onnx", feeds, QUANTIZED_BOUND)

    feeds = [(f"{n} tokens", experts_feed(n)) for n in (1, 9)]
    for form in ("fused", "loop"):
        bar_wrong_releases(model := ir.from_proto(experts_graph(form)))
        save_graph(model, plain := home / f"{form}.onnx")
        record(f"{form} experts", plain, feeds, BOUND)
        for lowered in ("int8", "int4"):
            lower(plain, path := home / f"{form} {lowered}.onnx", lowered)
            record(f"{form} experts in {lowered}", path, feeds, QUANTIZED_BOUND)

    (home / "scan.onnx").write_bytes(parse(SCAN).SerializeToString())
    feed = {"x": normal(3, 5, 16) / 4, "past": normal(3, 2, 8, 8), "g": normal(3, 5, 2) / 4}
    record("linear attention", home / "scan.onnx", [("5 tokens", feed)], BOUND)
    return home, floors


def test_the_oldest_releases_are_there():
    found = {folder.name.split("-")[1].rpartition(".")[0] for folder in FOLDERS}
    assert found >= IN_CI, "Run `make test-wide`, which installs them."


@pytest.mark.parametrize("folder", [*FOLDERS, ""], ids=lambda each: each and each.name)
def test_an_artifact_is_right_from_its_oldest_release_and_does_not_load_before(recorded, folder):
    home, floors = recorded
    command = [sys.executable, replay.__file__, home]
    found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": folder}))
    assert not folder or folder.name.endswith(found["version"])
    release = int(found["version"].split(".")[1])
    assert found["outcomes"] == {
        name: replay.RIGHT if release >= floor else replay.REFUSED for name, floor in floors.items()
    }
