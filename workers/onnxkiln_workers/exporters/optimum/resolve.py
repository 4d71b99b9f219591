"""A staged checkpoint, loaded as Optimum wants it."""

from pathlib import Path

from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.loading import quiet
from onnxkiln_workers.exporters.checkpoint.repository import Repository
from onnxkiln_workers.exporters.checkpoint.staging import Staged, stage
from onnxkiln_workers.exporters.checkpoint.transformers5.config import saved_by_version_5
from onnxkiln_workers.exporters.optimum.classes import caps_attention, model_class, needs_eager
from onnxkiln_workers.exporters.optimum.sentence_library import SentenceModel, library_note
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel


class Checkpoint(Staged):
    @quiet()
    def load(self) -> TorchModel:
        config, task, stack = self.config, self.source.task, self.found.stack
        kind = model_class(config, task, embeds_sentences=stack is not None)
        model = self.load_as(kind, needs_eager(config, self.found.settings))
        parts = (model, task, self.tokenizer, self.processor, self.sentence_head)
        if stack:
            return SentenceModel(*parts, stack=stack, folder=self.folder)
        return TorchModel(*parts)


@quiet()
def resolve(request: OptimizeRequest, repository: Repository, folder: Path) -> Checkpoint:
    checkpoint = Checkpoint(**vars(stage(request, repository, folder)))
    config, settings, notes = checkpoint.config, checkpoint.found.settings, checkpoint.notes
    if stack := checkpoint.found.stack:
        notes.append(library_note(stack, config))
    if saved_by_version_5(settings):
        notes.append("The checkpoint was saved by transformers 5, and translated for version 4.")
    if caps_attention(config) and not needs_eager(config, settings):
        notes.append(
            "Attention scores are not soft-capped, as in transformers 4's default, SDPA. For the "
            'cap, add "attn_implementation": "eager" to config.json.'
        )
    return checkpoint
