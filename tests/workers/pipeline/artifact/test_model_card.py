from datetime import UTC, datetime

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from workers.contract.measurements import Parity
from workers.contract.report import Machine, Report, Requirements, Source
from workers.pipeline.artifact.model_card import model_card


def card(**source):
    known = {"model_id": "acme/tiny", "commit": "c0ffee", "task": "fill-mask", "model_type": "bert"}
    report = Report(
        created_at=datetime.now(UTC),
        source=Source(**known | source),
        precision="fp32",
        versions={},
        machine=Machine(cpu="any", cores=1, memory_bytes=1, platform="any"),
        graphs=[],
        parity=Parity(passed=True, cases=[]),
        requires=Requirements(provider="cpu", opsets={"ai.onnx": 18}, min_onnxruntime="1.30"),
        usage="print('hello')",
    )
    return ModelCard(model_card(report))


def test_the_card_states_the_source_its_licence_and_what_it_requires():
    written = card(license="apache-2.0")
    assert (written.data.license, written.data.base_model) == ("apache-2.0", "acme/tiny")
    assert "onnxruntime 1.30 or later" in written.text and "ai.onnx 18" in written.text
    assert "states no licence" in card().text


@pytest.mark.parametrize(
    "text",
    ["<img src=x>", "[a](http://b) ![c](d)", "a\n---\nlicense: mit\n```python", "*a* _b_ `c` &lt;"],
)
def test_text_from_a_model_stays_text(text):
    written = card(model_id=text, license=text)
    assert (written.data.license, written.data.base_model) == ("other", text)
    tokens = MarkdownIt().parse(written.text)
    assert sum(token.type == "fence" for token in tokens) == 1
    title, *_, licence = (token for token in tokens if token.type == "inline")
    for line in (title, licence):
        (shown,) = line.children
        assert shown.type == "text" and " ".join(text.split()) in shown.content
