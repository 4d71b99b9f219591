"""The model card's snippet for graphs that no class loads, and running any snippet."""

import warnings
from contextlib import chdir
from pathlib import Path
from typing import Any

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.pipeline.runtime.sessions import within_the_cpu_limit

SNIPPET = "the model card's snippet"
FOLDER = 'folder = "."  # the artifact'


def bare_sessions(provider: Provider) -> str:
    name = "CUDAExecutionProvider" if provider == "cuda" else "CPUExecutionProvider"
    place = FOLDER
    if provider == "cuda":
        place = f"onnxruntime.preload_dlls()  # CUDA and cuDNN, if pip installed them\n{place}"
    return f"""from pathlib import Path

import onnxruntime

{place}
for path in sorted(Path(folder).glob("*.onnx")):
    model = onnxruntime.InferenceSession(path, providers=["{name}"])
    print(path.name, {{item.name: item.shape for item in model.get_inputs()}})
# Then: model.run(None, {{name: array, ...}})
"""


def run_snippet(snippet: str, folder: Path) -> tuple[ParityCase, dict[str, Any]]:
    """As if pasted in that folder. The report's line, and the names that the snippet leaves."""
    names: dict[str, Any] = {"print": lambda *_: None}
    doing("running the model card's snippet")
    try:
        with chdir(folder), warnings.catch_warnings(action="ignore"), within_the_cpu_limit():
            exec(snippet, names)
    except MemoryError:
        raise
    except Exception as error:
        cause = one_line(error).replace(str(folder), ".")
        return judge(SNIPPET, "the run", [Finding(None, cause)]), {}
    return judge(SNIPPET, "the run", [Finding(0.0)]), names
