"""The model card's snippet for graphs that no class loads, and running any snippet."""

import warnings
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

from onnxkiln_workers.contract.errors import one_line
from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.pipeline.runtime.progress import doing
from onnxkiln_workers.pipeline.runtime.sessions import within_the_cpu_limit

SNIPPET = "the model card's snippet"
FOLDER = 'folder = "."  # the artifact'
# For an input: the imports, the class that prepares it, and the lines that add it to `inputs`.
_TEXT = (
    "",
    "AutoTokenizer",
    'texts = ["The kiln was lit at dawn.", "Clay dries."]\n'
    "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
    'inputs.update(tokenizer(texts, padding=True, return_tensors="np"))',
)
_IMAGE = (
    "from PIL import Image\n",
    "AutoImageProcessor",
    'image = Image.radial_gradient("L").convert("RGB")  # or Image.open("photo.jpg")\n'
    "processor = AutoImageProcessor.from_pretrained(folder)\n"
    'inputs.update(processor(images=image, return_tensors="np"))',
)
_SOUND = (
    "",
    "AutoFeatureExtractor",
    "processor = AutoFeatureExtractor.from_pretrained(folder)\n"
    "rate = processor.sampling_rate\n"
    "audio = np.random.default_rng(0).normal(0, 0.1, rate)  # your recording, mono\n"
    "inputs.update(\n"
    '    processor(audio, sampling_rate=rate, return_attention_mask=True, return_tensors="np")\n'
    ")",
)
_READERS = {
    "input_ids": _TEXT,
    "pixel_values": _IMAGE,
    "input_values": _SOUND,
    "input_features": _SOUND,
}


def preparation(graph: Graph, runtime: str) -> str:
    """It imports `runtime`, and leaves the graph's inputs in `feed`."""
    readers = [_READERS[each.name] for each in graph.inputs if each.name in _READERS]
    feed = "".join(
        f'    "{each.name}": np.asarray(inputs["{each.name}"], np.{np.dtype(each.dtype).name}),\n'
        for each in graph.inputs
    )
    return (
        f"import numpy as np\nimport {runtime}\n"
        + "".join(imports for imports, _, _ in readers)
        + f"from transformers import {', '.join(sorted(kind for _, kind, _ in readers))}\n\n"
        + f"{FOLDER}\ninputs = {{}}\n"
        + "".join(f"{lines}\n" for _, _, lines in readers)
        + f"feed = {{\n{feed}}}\n"
    )


def session_call(graph: Graph, provider: Provider) -> str:
    preload = "onnxruntime.preload_dlls()  # CUDA and cuDNN, if pip installed them\n"
    return f"""
{preload * (provider == "cuda")}model = onnxruntime.InferenceSession(
    f"{{folder}}/{graph.file}", providers=["{provider.upper()}ExecutionProvider"]
)
outputs = dict(zip([item.name for item in model.get_outputs()], model.run(None, feed)))
print({{name: value.shape for name, value in outputs.items()}})
"""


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
