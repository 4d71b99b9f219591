"""Read a sentence-transformers model's `modules.json`, without importing that library."""

from dataclasses import dataclass

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.exporters.checkpoint.architectures import needs_remote_code
from onnxkiln_workers.exporters.checkpoint.repository import Repository, invalid_file, stays_inside

_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize"}


@dataclass(frozen=True)
class Module:
    name: str
    type: str
    path: str

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def read_modules(repository: Repository) -> list[Module]:
    """Empty for any other model."""
    if "modules.json" not in repository.files:
        return []
    modules = []
    for index, entry in enumerate(repository.read_json("modules.json", list)):
        if not isinstance(entry, dict) or "type" not in entry:
            raise invalid_file(repository.name, "modules.json", "lists a module with no type")
        if not stays_inside(path := str(entry.get("path") or "")):
            raise invalid_file(
                repository.name, "modules.json", f"names {path!r}, outside its folder"
            )
        modules.append(Module(str(entry.get("name", index)), str(entry["type"]), path))
    return modules


def embeds_sentences(modules: list[Module]) -> bool:
    return any(module.kind == "Pooling" for module in modules)


def check_modules(repository: Repository, modules: list[Module]) -> None:
    for index, module in enumerate(modules):
        if not module.type.startswith("sentence_transformers."):
            raise needs_remote_code(repository.name, module.type)
        if module.kind not in ({"Transformer"}, {"Pooling"}, _AFTER_POOLING)[min(index, 2)]:
            raise unsupported_module(repository, f"the module {module.kind} at position {index}")


def unsupported_module(repository: Repository, what: str) -> KilnError:
    return KilnError(
        ErrorCode.UNSUPPORTED_ARCHITECTURE,
        f"{repository.name} is a sentence-transformers model with {what}, which cannot be "
        "exported. To export its encoder alone, name a copy of its folder without modules.json.",
    )
