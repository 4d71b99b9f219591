"""What `choose_producer` refuses from the config and the list of files."""

import json
import subprocess
import sys

import pytest

from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters import resolve
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from tests.mock_hub import Repo, serve_hub

BERT = {"model_type": "bert", "architectures": ["BertModel"]}
OWN = {"auto_map": {"AutoModel": "own.Model"}}
WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"


def config(**changes):
    return {"config.json": BERT | changes, WEIGHTS: 1000}


def write(folder, files):
    """A number stands for a file of that size."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("x" * content if isinstance(content, int) else json.dumps(content))
    return folder


def producer_of(model, **fields):
    request = OptimizeRequest(model_id=str(model), **fields)
    return resolve.choose_producer(open_repository(request, lambda event: None), request)


MODULES = [{"type": f"sentence_transformers.models.{kind}"} for kind in ("CNN", "Pooling")]
ENCODER = [{"type": "sentence_transformers.models.Transformer"}]


def adapter(**changes):
    return {"adapter_config.json": {"peft_type": "LORA"} | changes, "adapter_model.bin": 1}


def stack(file, **settings):
    return config() | {"modules.json": ENCODER, file: settings}


OPTIMUM = {"exporter": "optimum"}
REFUSALS = [
    (adapter(), {}, "no_weights", "names no base"),
    (adapter(base_model_name_or_path="/gone"), {}, "model_not_found", "'/gone'"),
    (adapter(base_model_name_or_path="acme/gone"), {}, "model_private", "acme/gone"),
    (adapter(peft_type="PREFIX_TUNING") | config(), {}, "unsupported_architecture", "PREFIX"),
    (adapter(alora_invocation_tokens=[1]), {}, "unsupported_architecture", "alora"),
    (adapter(init_lora_weights="loftq"), {}, "unsupported_architecture", "loftq"),
    (adapter(peft_type="CPT") | {"model.onnx": 1}, {}, "unsupported_architecture", "--onnx-file"),
    (config() | {"adapter_model.bin": 1}, {}, "invalid_model_file", "adapter_model.bin"),
    (config() | {"model_head.pkl": 1}, {}, "unsupported_architecture", "model_head.pkl"),
    (config() | {"value_head.bin": 1}, {}, "unsupported_architecture", "value_head.bin"),
    (config() | {"hf_quant_config.json": {}}, {}, "unsupported_architecture", "hf_quant_config"),
    (
        {"modules.json": [{"type": "sentence_transformers.models.Router"}]},
        {},
        "unsupported_architecture",
        "Router",
    ),
    (
        config() | {"modules.json": [*ENCODER, {"type": "own.Dense"}]},
        {},
        "needs_remote_code",
        "own.Dense",
    ),
    (
        stack("config_sentence_transformers.json", activation_fn="torch.seed"),
        {},
        "needs_remote_code",
        "torch.seed",
    ),
    (
        stack("sentence_bert_config.json", config_args={"is_decoder": True}),
        {},
        "unsupported_architecture",
        "is_decoder",
    ),
    (
        stack("sentence_bert_config.json", tokenizer_name_or_path="a/b"),
        {},
        "unsupported_architecture",
        "tokenizer_name_or_path",
    ),
    ({WEIGHTS: 1}, {}, "unsupported_architecture", "no config.json"),
    ({"config.json": 5, WEIGHTS: 1}, {}, "invalid_model_file", "not JSON"),
    ({"inner/config.json": BERT}, {}, "unsupported_architecture", "--subfolder"),
    (config(), {"subfolder": "absent"}, "model_not_found", "no files in 'absent/'"),
    ({"config.json": BERT}, {}, "no_weights", "save_pretrained"),
    ({"q4.gguf": 1}, {}, "no_weights", "GGUF"),
    ({"adapter_config.json": {}}, {}, "no_weights", "adapter"),
    ({"config.json": BERT, INDEX: {"weight_map": {"w": "lost"}}}, {}, "corrupt_weights", "lost"),
    (config(quantization_config={"quant_method": "awq"}), {}, "no_weights", "awq"),
    (config(architectures=["OwnBert"], **OWN), {}, "needs_remote_code", "OwnBert"),
    (
        config() | {"tokenizer_config.json": {"tokenizer_class": "OwnTokenizer"} | OWN},
        {},
        "needs_remote_code",
        "OwnTokenizer",
    ),
    (config(model_type="made_up"), {}, "unsupported_architecture", "made_up"),
    (
        config(model_type="made_up") | {"onnx/model.onnx": 1},
        {},
        "unsupported_architecture",
        "--onnx-file onnx/model.onnx",
    ),
    (config() | {"modules.json": MODULES}, {}, "unsupported_architecture", "CNN"),
    (config(model_type="next", transformers_version="5.99"), {}, "needs_transformers_5", "next"),
    (config(model_type="qwen3_5"), OPTIMUM, "unsupported_architecture", "qwen3_5"),
    (config(rope_parameters={"rope_type": "new"}), OPTIMUM, "untranslatable_setting", "rope_type"),
    (config(), {"task": "object-detection"}, "unsupported_task", "fill-mask"),
    (config(model_type="bart"), {"task": "text-generation"}, "unsupported_task", "text2text"),
    (config(), {"task": "text-classification"}, "missing_head", "BertModel"),
    (config(), {"logits": "last"}, "invalid_value", "feature-extraction"),
    (config() | {WEIGHTS: 200_000}, {}, "model_too_large", "ONNXKILN_MAX_MODEL_BYTES"),
    (config() | {WEIGHTS: 60_000}, {}, "model_too_large", "ONNXKILN_JOB_MEMORY_BYTES"),
    ({"model.onnx": 1}, {"outputs": ["attentions"]}, "invalid_value", "--outputs"),
    ({"a.onnx": 1, "b.onnx": 1}, {}, "invalid_value", "--onnx-file"),
]
ROUTES = [
    (config(**OWN), {}, "optimum", ""),
    (config(**OWN), {"trust_remote_code": True}, "optimum", ""),
    (config(), {"exporter": "traced"}, "traced", ""),
    (config(), {"outputs": ["hidden_states"]}, "traced", ""),
    (config(model_type="mamba"), {}, "traced", ""),
    (config(model_type="qwen3_5"), {}, "traced", ""),
    (config(model_type="gemma"), {"task": "token-classification"}, "traced", ""),
    (config(rope_parameters={"rope_type": "new"}), {}, "traced", ""),
]
SCRIPT = """
import json, sys
from onnxkiln_workers.contract.errors import KilnError
from onnxkiln_workers.contract.request import OptimizeRequest
from onnxkiln_workers.exporters.checkpoint.hub import open_repository
from onnxkiln_workers.exporters.resolve import choose_producer

for request in map(OptimizeRequest.model_validate, json.load(sys.stdin)):
    try:
        answer = [choose_producer(open_repository(request, print), request), ""]
    except KilnError as error:
        answer = [error.code, error.message]
    print(json.dumps([*answer, sorted({"torch", "transformers", "optimum"} & set(sys.modules))]))
"""


def test_no_refusal_waits_for_a_model_library(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_MAX_MODEL_BYTES", "100000")
    monkeypatch.setenv("ONNXKILN_JOB_MEMORY_BYTES", "100000")
    cases = [*REFUSALS, *ROUTES]
    requests = [
        {"model_id": str(write(tmp_path / str(number), files)), **fields}
        for number, (files, fields, _, _) in enumerate(cases)
    ]
    command = [sys.executable, "-c", SCRIPT]
    lines = subprocess.check_output(command, input=json.dumps(requests), text=True).splitlines()
    for (_, _, code, named), line in zip(cases, lines, strict=True):
        answer, message, loaded = json.loads(line)
        assert (answer, loaded) == (code, []), message
        assert named in message


@pytest.mark.parametrize(
    ("files", "megabytes"),
    [
        (config() | {WEIGHTS: 10**6}, 1),
        (config(torch_dtype="bfloat16") | {WEIGHTS: 10**6}, 2),
        ({"config.json": BERT | {"dtype": "float32"}, "model.fp16.safetensors": 10**6}, 2),
        ({"model.onnx": 10**6, "model.onnx_data": 2 * 10**6, "model_q4.onnx": 10**6}, 3),
    ],
)
def test_a_job_that_cannot_fit_is_refused_before_the_download(
    files, megabytes, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with serve_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.repos["acme/large"] = Repo(write(tmp_path / "repo", files))
        monkeypatch.setattr(resolve, "memory_limit", lambda: 2 * megabytes * 10**6)
        producer_of("acme/large")
        monkeypatch.setattr(resolve, "memory_limit", lambda: 2 * megabytes * 10**6 - 1)
        with pytest.raises(KilnError) as caught:
            producer_of("acme/large")
        assert hub.downloaded() <= {"config.json"}
    assert caught.value.code == ErrorCode.MODEL_TOO_LARGE
    assert f"between {2 * megabytes} and 1,50{3 * megabytes} MB" in caught.value.message
    assert "a machine with more memory" in caught.value.message


@pytest.mark.parametrize(
    "files",
    [
        config(),
        {"config.json": BERT, "pytorch_model.bin.index.json": {"weight_map": {"w": "a"}}, "a": 1},
        {f"0_BERT/{name}": content for name, content in config().items()}
        | {"modules.json": [{"type": "sentence_transformers.models.BERT", "path": "0_BERT"}]},
    ],
)
def test_pytorch_weights_go_before_the_graphs_beside_them(files, tmp_path):
    assert producer_of(write(tmp_path, files | {"onnx/model.onnx": 1})) == "optimum"


@pytest.mark.parametrize("file", ["config.json", WEIGHTS])
def test_one_file_of_a_checkpoint_is_not_taken_for_a_graph(file, tmp_path):
    with pytest.raises(KilnError, match="Name the folder"):
        producer_of(write(tmp_path, config()) / file)
