"""The model card's snippet for a traced model, and the check that it gives the source's answer."""

from pathlib import Path

import numpy as np

from onnxkiln_workers.contract.graphs import Provider
from onnxkiln_workers.exporters.bundle.cases import Case, Reference
from onnxkiln_workers.exporters.bundle.folder import SNIPPET_CASE, Bundle
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.bundle.orders import Usage
from onnxkiln_workers.exporters.generation import check as loader
from onnxkiln_workers.exporters.generation.snippet import generation_snippet
from onnxkiln_workers.exporters.inputs.signature import signature_of
from onnxkiln_workers.exporters.inputs.snippets import FOLDER, SNIPPET, bare_sessions, run_snippet
from onnxkiln_workers.exporters.pytorch.reference import reference_of
from onnxkiln_workers.exporters.pytorch.refusal import if_pytorch_takes
from onnxkiln_workers.exporters.traced.model import TracedModel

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


def prepare_usage(
    source: TracedModel,
    graphs: tuple[Graph, ...],
    bundle: Bundle,
    provider: Provider,
    notes: list[str],
) -> str:
    """Returns the snippet."""
    signature = signature_of(source)
    if signature.decoder:
        loader.add_loader(bundle.files)
        notes += loader.record(source, graphs, bundle)
        return generation_snippet(source, provider)
    preparation = _preparation(graphs[0])
    if feed := run_snippet(preparation, bundle.files)[1].get("feed"):
        with if_pytorch_takes("snippet's case", notes):
            case = Case(SNIPPET, feed)
            bundle.write(SNIPPET_CASE, reference_of(source, signature, case, graphs), Reference)
            return preparation + _call(graphs[0], provider)
    return bare_sessions(provider)  # Nothing beside the model makes its inputs.


def use_folder(bundle: Bundle, folder: Path, provider: Provider, exact: bool) -> Usage:
    """Unless `exact`, the tokens may differ from PyTorch's."""
    line, names = run_snippet(bundle.manifest.snippet, folder)
    outputs = names.get("outputs")
    names.clear()  # The snippet's sessions go before others come.
    return Usage([line, *loader.compare(bundle, folder, provider, exact)], outputs)


def _preparation(graph: Graph) -> str:
    readers = [_READERS[each.name] for each in graph.inputs if each.name in _READERS]
    feed = "".join(
        f'    "{each.name}": np.asarray(inputs["{each.name}"], np.{np.dtype(each.dtype).name}),\n'
        for each in graph.inputs
    )
    return (
        "import numpy as np\nimport onnxruntime\n"
        + "".join(imports for imports, _, _ in readers)
        + f"from transformers import {', '.join(sorted(kind for _, kind, _ in readers))}\n\n"
        + f"{FOLDER}\ninputs = {{}}\n"
        + "".join(f"{lines}\n" for _, _, lines in readers)
        + f"feed = {{\n{feed}}}\n"
    )


def _call(graph: Graph, provider: Provider) -> str:
    preload = "onnxruntime.preload_dlls()  # CUDA and cuDNN, if pip installed them\n"
    return f"""
{preload * (provider == "cuda")}model = onnxruntime.InferenceSession(
    f"{{folder}}/{graph.file}", providers=["{provider.upper()}ExecutionProvider"]
)
outputs = dict(zip([item.name for item in model.get_outputs()], model.run(None, feed)))
print({{name: value.shape for name, value in outputs.items()}})
"""
