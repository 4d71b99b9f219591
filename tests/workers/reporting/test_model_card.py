import re
from datetime import UTC, datetime

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from onnxkiln_workers.contract.measurements import Parity
from onnxkiln_workers.contract.report import Machine, Report, Requirements, Source
from onnxkiln_workers.reporting.model_card import model_card, write_card
from onnxkiln_workers.reporting.targets import pip_command
from tests.lowered import candidate, lowered, result

JOINER = "\u2060"  # Unseen; it keeps a host from making a link.


def a_report(**source):
    known = {"model_id": "acme/tiny", "commit": "c0ffee", "task": "fill-mask", "model_type": "bert"}
    return Report(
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


def card(**source):
    return ModelCard(model_card(a_report(**source)))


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
        assert shown.type == "text" and " ".join(text.split()) in shown.content.replace(JOINER, "")


def test_a_lower_precision_is_stated_with_its_figures_its_layers_and_the_plot(tmp_path):
    write_card(lowered(a_report()), tmp_path)
    written = ModelCard.load(tmp_path / "README.md")
    for words in (
        "(fill-mask, int8)",
        "passed in fp32, before the precision was lowered",
        "on 48 built-in samples, held apart from the 32 that calibration saw.",
        "| mean\\_cosine | passed | 0.9981 | at least 0.995 |",
        "| int8 | 2 | 90.0% |",
        "| words | words | fp32 | Sensitive: words |",
        "| int4 | failed | 3.10x (2.94 to 3.26) | mean\\_cosine 0.9712 (at least 0.995) |",
        "| It missed a bound. |",
        "runs these nodes: 1 Einsum",
    ):
        assert words in written.text
    [picture] = re.findall(r"!\[.*\]\((.*)\)", written.text)
    assert "int8, delivered" in (tmp_path / picture).read_text()


def test_a_gain_whose_interval_holds_one_is_called_noise():
    report = a_report()
    report.candidates = [candidate("fp32", 1.02, result(1.0), delivered=True)]
    assert "1.02x (0.97 to 1.07, within the noise)" in model_card(report)


def test_a_plain_fp32_card_has_no_plot_and_no_accuracy(tmp_path):
    write_card(a_report(), tmp_path)
    [written] = tmp_path.iterdir()
    assert "Accuracy" not in written.read_text() and "lowered" not in written.read_text()


def test_the_names_of_layers_stay_text_in_their_own_cells():
    text = "a | <img src=x>\n[b](http://c) `d`"
    page = MarkdownIt().enable("table").render(model_card(lowered(a_report(), text)))
    page = page.replace(JOINER, "")
    assert page.count("<td>a | &lt;img src=x&gt; [b](http://c) `d`</td>") == 3
    assert page.count("<img") == 1 and "<a " not in page


def test_the_card_asks_only_for_the_packages_that_its_snippet_imports():
    report = a_report()
    report.usage = "import onnxruntime"
    runtime = f"pip install 'onnxruntime>={report.requires.min_onnxruntime}'"
    assert pip_command(report) == runtime
    assert ModelCard(model_card(report)).data.library_name == "onnx"
    report.usage = "import transformers\ntokenizer.apply_chat_template(messages)"
    assert pip_command(report) == f"{runtime} transformers jinja2"
    report.usage = "from optimum.onnxruntime import ORTModel\nfrom transformers import pipeline"
    assert pip_command(report) == f"{runtime} optimum-onnx transformers"
    assert ModelCard(model_card(report)).data.library_name == "optimum"
