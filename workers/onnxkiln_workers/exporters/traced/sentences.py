"""A parity case from sentence-transformers' own `encode`, which applies the source's modules."""

from collections.abc import Iterator

import torch

from onnxkiln_workers.contract.errors import ErrorCode, KilnError, one_line
from onnxkiln_workers.exporters.bundle.agreement import expect
from onnxkiln_workers.exporters.bundle.cases import Case, Output, Reference
from onnxkiln_workers.exporters.bundle.manifest import Graph
from onnxkiln_workers.exporters.checkpoint.staging import Staged
from onnxkiln_workers.exporters.inputs.layout import input_names
from onnxkiln_workers.exporters.traced.model import TracedModel
from onnxkiln_workers.pipeline.runtime.progress import doing

CASE, OUTPUT = "SentenceTransformer.encode", "sentence_embedding"
_TEXTS = ("Clay dries.", "The potter lit the KILN well before dawn, then waited.", "Glaze runs.")


def library_references(
    staged: Staged, source: TracedModel, graphs: tuple[Graph, ...], notes: list[str]
) -> Iterator[Reference]:
    if not (stack := staged.found.stack):
        return
    notes.append(
        f"The ONNX backend of {stack.library} needs transformers 4, and was not tried. Run the "
        "graph itself, as the snippet does, and put the model's prompts before your texts."
    )
    if not stack.has_sentence_head:
        notes.append("The graph ends with the encoder: the other modules are yours to apply.")
    if not stack.has_sentence_head or source.tokenizer is None:
        return
    doing("running sentence-transformers")
    from sentence_transformers import SentenceTransformer

    try:
        model = SentenceTransformer(
            str(staged.folder),
            device="cpu",
            local_files_only=True,
            trust_remote_code=staged.found.runs_code,
            model_kwargs={"dtype": torch.float32},
        )
        features = model.preprocess(list(_TEXTS))
        embeddings = model.encode(list(_TEXTS), prompt="", show_progress_bar=False)
    except (MemoryError, OSError):
        raise
    except Exception as error:
        name = stack.repository.name
        raise KilnError(
            ErrorCode.INVALID_MODEL_FILE,
            f"{stack.library} cannot run {name} as its modules.json describes it "
            f"({one_line(error).replace(str(staged.folder), name)}). Save it again, or for its "
            "encoder alone name a copy of its folder without modules.json.",
        ) from error
    inputs = {name: features[name].numpy() for name in input_names(graphs) if name in features}
    output = Output((CASE, OUTPUT), expect(embeddings))
    yield Reference(Case(CASE, inputs), [(CASE, {OUTPUT: output})])
