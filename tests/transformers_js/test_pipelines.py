"""`pipeline(task, folder)` with no options gives PyTorch's results, in both versions."""

import json
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from sentence_transformers.sentence_transformer import modules

from onnxkiln_workers.contract.report import CheckFailed
from onnxkiln_workers.pipeline.consumers.transformers_js import layout, node
from onnxkiln_workers.pipeline.runtime import graph_files
from onnxkiln_workers.targets.transformers_js import NEWEST, VERSIONS, versions_with
from tests.checkpoints import edit_json, optimized
from tests.transformers_js import table
from tests.transformers_js.scripts import printed
from tests.transformers_js.sources import (
    TEXTS,
    chatting,
    for_js,
    sentences,
    translating,
    whispering,
    with_state_space_layers,
)
from tests.workers.pipeline.package.test_towers import saved
from tests.zoo import save_model

pytestmark = [pytest.mark.wide, pytest.mark.filterwarnings("ignore")]

FASTEMBED = "2.1.0"
CLIP = np.sin(np.arange(12_000, dtype=np.float32) ** 1.3 / 90) / 2
EMBED = "(await pipe(texts, { pooling: 'mean', normalize: true })).tolist()"
ROUGH = {"top_token_agreement": 0.1}  # Random weights are all near ties.


def in_each_version(folder, task, expression, versions=VERSIONS, **constants):
    script = f"""
        import * as library from "@huggingface/transformers";
        library.env.allowRemoteModels = false;
        const {{ {", ".join(["texts", *constants])} }} = {json.dumps({"texts": TEXTS} | constants)};
        const pipe = await library.pipeline("{task}", {json.dumps(str(folder))});
        console.log(JSON.stringify({expression}));
    """
    return [printed(script, version) for version in versions]


def checked(report):
    return [c.runtime.split()[-1] for c in report.target.checks if c.done and ".js" in c.runtime]


def graphs_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx*"))


def continued(source, texts, count=6):
    tokenizer = tf.AutoTokenizer.from_pretrained(source, padding_side="left")
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    model = tf.AutoModelForCausalLM.from_pretrained(source)
    tokens = model.generate(**inputs, max_new_tokens=count, min_new_tokens=count)
    return tokenizer.batch_decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    model, source = sentences(
        tmp_path_factory.mktemp("fp32"), modules.Pooling(64), modules.Normalize()
    )
    return model, *for_js(source)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    model, source = sentences(tmp_path_factory.mktemp("int8"), modules.Pooling(64, "cls"))
    return model, *for_js(source, precision="int8")


def test_the_table_is_what_the_library_knows():
    known = table.known()
    for topic, names in known[NEWEST].items():
        for name in names:
            having = tuple(version for version in VERSIONS if name in known[version][topic])
            assert versions_with(topic, name) == having, "Run `make docs`."
    stored = json.loads(table.TABLE.read_text())
    listed = {topic: set(" ".join(rows.values()).split()) for topic, rows in stored.items()}
    assert listed == {topic: set(names) for topic, names in known[NEWEST].items()}


def test_embeddings(embedder):
    model, folder, report = embedder
    for vectors in in_each_version(folder, "feature-extraction", EMBED):
        assert np.allclose(vectors, model.encode(TEXTS), atol=1e-5)
    assert checked(report) == list(VERSIONS)
    assert graphs_in(folder) == [report.graphs[0].file] == ["onnx/model.onnx"]
    assert '{ pooling: "mean", normalize: true }' in report.usage
    card = (folder / "README.md").read_text()
    assert f"```javascript\n{report.usage}```" in card and report.target.install in card


def test_int8_embeddings(quantized):
    model, folder, report = quantized
    expression = EMBED.replace("mean", "cls")
    for vectors in in_each_version(folder, "feature-extraction", expression):
        cosines = (vectors * model.encode(TEXTS, normalize_embeddings=True)).sum(1)
        assert cosines.min() > 0.99
    assert graphs_in(folder) == ["onnx/model_quantized.onnx"]
    assert {layer.file for layer in report.layers} == {"onnx/model_quantized.onnx"}
    assert '{ pooling: "cls" }' in report.usage


@pytest.mark.parametrize("version", VERSIONS)
def test_chromium_embeds_on_webassembly(embedder, quantized, version, page, tmp_path):
    """Left to itself, a browser would look for the int8 file in both folders."""
    packages = node.installed(version) / "node_modules"
    for name, place in {"fp32": embedder[1], "int8": quantized[1], "npm": packages}.items():
        (tmp_path / name).symlink_to(place)
    (tmp_path / "index.html").write_text('<link rel="icon" href="data:,">')
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            exact, rough = page.evaluate(
                """async (texts) => {
                    const library = "/npm/@huggingface/transformers/dist/transformers.js";
                    const { pipeline, env } = await import(library);
                    env.allowRemoteModels = false;
                    env.allowLocalModels = true;
                    env.backends.onnx.wasm.wasmPaths = "/npm/onnxruntime-web/dist/";
                    const embed = async (folder, pooling) => {
                        const pipe = await pipeline("feature-extraction", folder);
                        return (await pipe(texts, { pooling, normalize: true })).tolist();
                    };
                    return [await embed("/fp32", "mean"), await embed("/int8", "cls")];
                }""",
                TEXTS,
            )
        finally:
            server.shutdown()
    assert np.allclose(exact, embedder[0].encode(TEXTS), atol=1e-5)
    assert (rough * quantized[0].encode(TEXTS, normalize_embeddings=True)).sum(1).min() > 0.99


def test_fastembed_takes_this_target_or_its_release(quantized, tmp_path):
    """It always takes the first token's vector, and normalizes it."""
    model, source = sentences(tmp_path, modules.Pooling(64, "cls"))
    shutil.copy(quantized[1] / "tokenizer.json", source)  # with merges in the form that it reads
    plain, _ = optimized(source, tmp_path, min_onnxruntime="1.21")
    folders = [(str(plain), "model.onnx"), (str(quantized[1]), "onnx/model_quantized.onnx")]
    script = f"""
        import {{ EmbeddingModel, FlagEmbedding }} from "fastembed";
        const found = [], model = EmbeddingModel.CUSTOM;
        for (const [modelAbsoluteDirPath, modelName] of {json.dumps(folders)}) {{
            const loaded = await FlagEmbedding.init({{ model, modelAbsoluteDirPath, modelName }});
            const {{ value }} = await loaded.embed({json.dumps(TEXTS)}).next();
            found.push(value.map((vector) => [...vector]));
        }}
        console.log(JSON.stringify(found));
    """
    exact, rough = printed(script, FASTEMBED, package="fastembed")
    wanted = model.encode(TEXTS, normalize_embeddings=True)
    assert np.allclose(exact, wanted, atol=1e-5)
    assert (rough * wanted).sum(1).min() > 0.99


@torch.no_grad()
def test_classification_of_texts_and_of_pairs(tmp_path, monkeypatch):
    """Optimum's RoBERTa has no token types, so here they are an optional input."""
    source = save_model("roberta", tmp_path / "m", task="text-classification", type_vocab_size=2)
    names = ["input_ids", "token_type_ids", "attention_mask"]
    edit_json(source / "tokenizer_config.json", model_input_names=names)
    monkeypatch.setattr(graph_files, "MAX_INLINE_BYTES", 0)
    folder, _ = for_js(source)

    model = tf.AutoModelForSequenceClassification.from_pretrained(source)
    tokenize = partial(tf.AutoTokenizer.from_pretrained(source), padding=True, return_tensors="pt")
    scores = model(**tokenize(TEXTS)).logits.softmax(1).max(1)
    pairs = "pipe.tokenizer(texts, { text_pair: texts.toReversed(), padding: true })"
    expression = f"[await pipe(texts), (await pipe.model({pairs})).logits.tolist()]"
    for labels, logits in in_each_version(folder, "text-classification", expression):
        assert [each["label"] for each in labels] == [f"LABEL_{n}" for n in scores.indices]
        assert np.allclose([each["score"] for each in labels], scores.values, atol=1e-5)
        assert np.allclose(logits, model(**tokenize(TEXTS, TEXTS[::-1])).logits, atol=1e-4)
    assert graphs_in(folder) == ["onnx/model.onnx", "onnx/model.onnx_data"]


def test_generation_on_a_padded_batch_and_in_a_chat(tmp_path):
    folder, report = for_js(source := chatting(tmp_path / "m"), logits="last")
    expression = """await Promise.all([texts, [{ role: "user", content: texts[1] }]].map(
        (prompt) => pipe(prompt, { max_new_tokens: 6, min_new_tokens: 6 })))"""
    prompt = f"user: {TEXTS[1]}</s>answer:"
    for batch, (chat,) in in_each_version(folder, "text-generation", expression):
        assert [row["generated_text"] for (row,) in batch] == continued(source, TEXTS)
        reply = chat["generated_text"][-1]["content"]
        assert prompt.replace("</s>", "") + reply == continued(source, [prompt])[0]
    assert 'role: "user"' in report.usage and not (folder / "onnx_generation.py").exists()


@pytest.mark.parametrize(
    ("name", "precision", "file"),
    [("falcon", "fp16", "model_fp16.onnx"), ("gpt_bigcode", "int4", "model_q4.onnx")],
)
def test_caches_that_the_library_guesses_wrongly_in_lower_precisions(
    name, precision, file, tmp_path
):
    folder, report = for_js(save_model(name, tmp_path / "m"), precision=precision, accuracy=ROUGH)
    assert checked(report) == list(VERSIONS) and graphs_in(folder) == [f"onnx/{file}"]


def test_translation(tmp_path):
    folder, _ = for_js(source := translating(tmp_path / "m"))
    tokenizer = tf.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    tokens = tf.AutoModelForSeq2SeqLM.from_pretrained(source).generate(**inputs, max_new_tokens=6)
    wanted = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    for rows in in_each_version(folder, "translation", "await pipe(texts, { max_new_tokens: 6 })"):
        assert [row["translation_text"] for row in rows] == wanted


def test_whisper_transcribes_and_suppresses_tokens(tmp_path):
    folder, _ = for_js(source := whispering(tmp_path / "m"))
    processor = tf.AutoProcessor.from_pretrained(source)
    inputs = processor(CLIP, sampling_rate=16_000, return_tensors="pt")
    model = tf.AutoModelForSpeechSeq2Seq.from_pretrained(source)
    (wanted,) = processor.batch_decode(model.generate(**inputs, max_new_tokens=8))
    expression = "await pipe(new Float32Array(clip), { max_new_tokens: 8 })"
    found = in_each_version(folder, "automatic-speech-recognition", expression, clip=CLIP.tolist())
    assert found == [{"text": wanted}] * 2


@torch.no_grad()
def test_ctc_transcribes_and_keeps_double_letters(tmp_path):
    folder, _ = for_js(source := save_model("hubert", tmp_path / "m"))
    processor = tf.AutoProcessor.from_pretrained(source)
    inputs = processor(CLIP, sampling_rate=16_000, return_tensors="pt")
    logits = tf.AutoModelForCTC.from_pretrained(source)(**inputs).logits
    (wanted,) = processor.batch_decode(logits.argmax(-1))
    ids = processor.tokenizer.convert_tokens_to_ids(["a", "a", "<pad>", "a"])
    expression = f"""[(await pipe(new Float32Array(clip))).text,
        pipe.tokenizer.decode({ids}, {{ skip_special_tokens: true }})]"""
    found = in_each_version(folder, "automatic-speech-recognition", expression, clip=CLIP.tolist())
    assert found == [[wanted, "aa"]] * 2


@torch.no_grad()
def test_two_towers_load_together_and_apart(tmp_path):
    source = saved("clip", tmp_path / "m")
    folder, report = for_js(tmp_path / "m")
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    inputs = source.processor(Image.fromarray(pixels), return_tensors="pt")
    wanted = torch.nn.functional.normalize(source.model.get_image_features(**inputs))
    expression = "(await pipe(new library.RawImage(Uint8Array.from(pixels), 32, 32, 3))).tolist()"
    task, flat = "image-feature-extraction", pixels.ravel().tolist()
    for vectors in in_each_version(folder, task, expression, pixels=flat):
        assert np.allclose(vectors, wanted, atol=1e-4)
    assert checked(report) == list(VERSIONS)
    assert graphs_in(folder) == [f"onnx/{part}model.onnx" for part in ("", "text_", "vision_")]


def test_a_traced_model_that_only_version_4_knows_says_so(tmp_path):
    _, report = for_js(with_state_space_layers(tmp_path / "m"), "traced")
    assert checked(report) == [NEWEST]
    assert any(cost.startswith("Only version 4") for cost in report.target.costs)


def test_a_folder_that_is_wrong_only_in_the_library_is_not_delivered(tmp_path, monkeypatch):
    """Left as it is, the graph's optional mask is hidden from the library."""
    monkeypatch.setattr(layout, "adapt", lambda graph, described, model: described)
    with pytest.raises(CheckFailed, match=r"not right in transformers\.js 3\.8.*clips of diff"):
        for_js(save_model("hubert", tmp_path / "m"))
    assert not (tmp_path / "artifact").exists()
