"""What `import onnxkiln` promises. A name may join these lists, and never leave them."""

import ast
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

import onnxkiln
from onnxkiln.library.fields import Fields, ServiceFields
from onnxkiln_workers.contract.errors import ErrorCode
from onnxkiln_workers.contract.request import OptimizeRequest

PACKAGE = Path(onnxkiln.__file__).parent


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names():
    names = {"Client", "Error", "Job", "Report", "errors", "optimize"}
    assert public(onnxkiln) == set(onnxkiln.__all__) == names
    assert all(getattr(onnxkiln, name) for name in names)
    assert public(onnxkiln.Client) == {"submit", "job"}
    assert public(onnxkiln.Job) == {
        *("id", "url", "status", "verdict", "gates", "publication", "report"),
        *("wait", "download", "refresh", "cancel"),
    }


def test_importing_loads_nothing_and_the_names_load_only_the_clients_libraries():
    script = (
        "import sys, onnxkiln; print(*sys.modules); from onnxkiln import *; print(*sys.modules)"
    )
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    first, then = (set(line.split()) for line in lines)
    assert not first & {"onnxkiln_workers", "pydantic", "httpx"}
    assert "httpx" in then and not then & {"torch", "transformers", "onnx", "numpy", "psutil"}


def test_the_keywords_are_the_requests_fields():
    fields = OptimizeRequest.model_fields
    assert set(ServiceFields.__annotations__) == set(fields) - {"model_id"}
    assert set(fields) - set(Fields.__annotations__) == {"model_id", "callback_url", "force"}
    wider = {"subfolder", "onnx_file", "passes", "workloads", "samples", "accuracy", "gates"}
    for name, kind in ServiceFields.__annotations__.items():
        if name == "outputs":
            assert get_args(kind) == get_args(fields[name].annotation)
        elif name not in wider:
            assert kind == fields[name].annotation, name


@pytest.mark.parametrize(
    ("function", "keywords"), [(onnxkiln.optimize, Fields), (onnxkiln.Client.submit, ServiceFields)]
)
def test_help_shows_each_keyword_with_a_default_that_changes_nothing(function, keywords):
    parameters, text = inspect.signature(function).parameters, pydoc.render_doc(function)
    defaults = {name: parameters[name].default for name in keywords.__annotations__}
    assert OptimizeRequest(model_id="a/b", **defaults) == OptimizeRequest(model_id="a/b")
    assert all(re.search(rf"^ +{name}: (?!None)", text, re.MULTILINE) for name in defaults)


def test_each_code_has_an_exception_that_a_type_checker_sees_and_that_pickles():
    stub = ast.parse((PACKAGE / "errors.pyi").read_text())
    listed = {node.name for node in stub.body if isinstance(node, ast.ClassDef)}
    assert listed == public(onnxkiln.errors)
    kinds = [getattr(onnxkiln.errors, name) for name in listed]
    assert {kind.code for kind in kinds} == set(ErrorCode)
    for kind in kinds:
        copy = pickle.loads(pickle.dumps(kind("Why.", job_id="1")))
        assert isinstance(copy, onnxkiln.Error)
        assert (type(copy), str(copy), copy.message, copy.job_id) == (kind, "Why.", "Why.", "1")


PROGRAM = """\
from pathlib import Path
import onnxkiln
try:
    report = onnxkiln.optimize(Path("a"), "b", samples=[("a", "b")], gates={"min_speedup": 1})
    folder: Path = onnxkiln.Client().submit("a", force=True).wait(timeout=1).download("b")
except onnxkiln.errors.GateFailed as error:
    code: str = error.code
onnxkiln.optimize("a", "b", precision="int7")  # wrong
onnxkiln.optimize("a", "b", force=True)  # wrong
onnxkiln.optimise  # wrong
onnxkiln.errors.GateFaild  # wrong
number: int = report.source.task  # wrong
"""


@pytest.mark.wide
def test_a_type_checker_finds_just_the_mistakes_in_a_users_program(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "mine.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {str(n) for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"^mine.py:(\d+): error", said, re.MULTILINE)) == wrong, said
