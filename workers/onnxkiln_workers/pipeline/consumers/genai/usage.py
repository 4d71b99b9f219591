"""Which tokenizer gives the source's ids, and the model card's snippet with that one."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from onnxkiln_workers.contract.measurements import ParityCase
from onnxkiln_workers.exporters.bundle.agreement import Finding, judge
from onnxkiln_workers.exporters.bundle.generation import Prompting, Tokenized
from onnxkiln_workers.exporters.checkpoint.transformers5 import environment
from onnxkiln_workers.exporters.inputs.snippets import FOLDER, SNIPPET
from onnxkiln_workers.pipeline.consumers.delivery import Delivery
from onnxkiln_workers.pipeline.consumers.genai.config import Config
from onnxkiln_workers.pipeline.consumers.genai.engine import Engine, EngineError
from onnxkiln_workers.targets.genai import ENGINE, ENGINE_RELEASE

_NEW_TOKENS = 40
# transformers and the engine both take this class to mean: as tokenizer.json says.
_ANY_CLASS = "PreTrainedTokenizerFast"


@dataclass(frozen=True)
class Usage:
    delivery: Delivery
    prompting: Prompting
    config: Config

    def check(self, engine: Engine) -> Iterator[ParityCase]:
        """Describe it too, once it is known whose tokenizer serves."""
        folder, prompting, fault = self.delivery.build.folder, self.prompting, None
        if prompting.texts and (fault := _fit_tokenizer(engine, folder, prompting)) is None:
            names = ", ".join(each.name for each in (*prompting.texts, *prompting.chats))
            yield judge("the engine's tokenizer", "token ids", [Finding(0.0, f"Of {names}.")])
        if fault and self._is_traced:
            engine = replace(engine, libraries=(*engine.libraries, environment.prepare()))
        yield self.describe(fault).check(engine, folder)

    def describe(self, fault: str | None) -> "Snippet":
        """In the report. `fault` is that of the engine's tokenizer."""
        account, packages = self.delivery.account, [f"{ENGINE}>={ENGINE_RELEASE}"]
        if fault:
            packages += ["transformers>=5" if self._is_traced else "transformers", "jinja2"]
            account.costs.append(
                f"Do not use the engine's own tokenizer: it {fault}. The snippet takes that of "
                "transformers."
            )
        account.install = shlex.join(["pip", "install", *packages])
        snippet = _snippet(self.prompting, self.config, borrows_tokenizer=bool(fault))
        self.delivery.report.usage = snippet.code
        return snippet

    @property
    def _is_traced(self) -> bool:
        return self.delivery.report.source.exporter == "traced"


def _fit_tokenizer(engine: Engine, folder: Path, prompting: Prompting) -> str | None:
    """What is wrong with the engine's tokenizer, if anything. It knows only some classes' names."""
    path = folder / "tokenizer_config.json"
    if (fault := _fault(engine, folder, prompting)) is None or not path.exists():
        return fault
    original = path.read_bytes()
    settings = json.loads(original) | {"tokenizer_class": _ANY_CLASS}
    path.write_text(json.dumps(settings, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    if _fault(engine, folder, prompting) is None:
        return None
    path.write_bytes(original)
    return fault


def _fault(engine: Engine, folder: Path, prompting: Prompting) -> str | None:
    wanted, special = [*prompting.texts, *prompting.chats], prompting.adds_special_tokens
    try:
        found = engine.call("tokenize", folder, sources=[t.source for t in wanted], special=special)
    except EngineError as error:
        return f"fails on this model ({error})"
    for each, (ids, text) in zip(wanted, found, strict=True):
        if ids != each.ids:
            return f"gives other ids than the source's for {each.name}"
        if text.strip() != each.decoded.strip():
            return f"decodes {each.name} otherwise than the source's"
    return None


@dataclass(frozen=True)
class Snippet:
    code: str
    prompt: list[int]  # that it must come to

    def check(self, engine: Engine, folder: Path) -> ParityCase:
        try:
            is_same = engine.call("paste", folder, snippet=self.code) == self.prompt
            finding = Finding(0.0) if is_same else Finding(None, "its ids are not the source's")
        except EngineError as error:
            finding = Finding(None, str(error))
        return judge(SNIPPET, "the run", [finding])


def _snippet(prompting: Prompting, config: Config, borrows_tokenizer: bool) -> Snippet:
    """It holds no text of the model's. With `borrows_tokenizer`, it takes transformers'."""
    context, vocabulary = config.model["context_length"], config.model["vocab_size"]
    examples = prompting.chats[:1] + prompting.texts[:1]
    fitting = (t for t in examples if 0 < len(t.ids) < context and max(t.ids) < vocabulary)
    imports, shown = ["import onnxruntime_genai as og"], "tokenizer.decode(answer)"
    if (example := next(fitting, None)) is None:
        prompt = prompting.ids[: context - 1]
        lines, shown = ["", f"prompt = {prompt}  # from your tokenizer"], "answer"
    elif borrows_tokenizer:
        prompt, lines = example.ids, _with_transformers(example)
        imports.append("from transformers import AutoTokenizer")
        shown = "tokenizer.decode(answer, skip_special_tokens=True)"
    else:
        prompt, lines = example.ids, _with_the_engine(example, prompting.adds_special_tokens)
        imports = imports if isinstance(example.source, str) else ["import json", "", *imports]
    count = min(_NEW_TOKENS, context - len(prompt))
    code = [
        *imports,
        "",
        FOLDER,
        "model = og.Model(folder)",
        *lines,
        "params = og.GeneratorParams(model)",
        f"params.set_search_options(max_length=len(prompt) + {count})",
        "generator = og.Generator(model, params)",
        "generator.append_tokens(prompt)",
        "while not generator.is_done():",
        "    generator.generate_next_token()",
        "answer = generator.get_sequence(0)[len(prompt) :]",
        f"print({shown})",
    ]
    return Snippet("\n".join(code) + "\n", prompt)


def _with_the_engine(example: Tokenized, adds_special_tokens: bool) -> list[str]:
    lines, source = ["tokenizer = og.Tokenizer(model)", ""], json.dumps(example.source)
    if not isinstance(example.source, str):
        chat = "tokenizer.apply_chat_template(json.dumps(messages))"
        return [*lines, f"messages = {source}", f"prompt = tokenizer.encode({chat})"]
    special = ['tokenizer.update_options(add_special_tokens="true")'] * adds_special_tokens
    return [*lines, *special, f"prompt = tokenizer.encode({source})"]


def _with_transformers(example: Tokenized) -> list[str]:
    lines = ["tokenizer = AutoTokenizer.from_pretrained(folder)", ""]
    source = json.dumps(example.source)
    if isinstance(example.source, str):
        return [*lines, f"prompt = tokenizer.encode({source})"]
    chat = "tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)"
    return [*lines, f"messages = {source}", f"prompt = {chat}"]
