"""Tiny checkpoints with the traits that transformers.js is sensitive to."""

import json

import sentencepiece
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import processors

from onnxkiln_workers.exporters.inputs.text import PROSE
from tests.checkpoints import edit_json, optimized
from tests.zoo import build_preprocessor, save_model
from tests.zoo.table import BOS, GROUPED, TOKENS, VOCAB_SIZE

TEXTS = ["The potter lit the kiln well before dawn, then waited.", "Clay.", "Glaze runs thin."]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}answer:"


def for_js(source, exporter="optimum", **request):
    """Left to choose, a job that failed would be traced, and might pass that way."""
    return optimized(source, source.parent, target="transformers.js", exporter=exporter, **request)


def sentences(folder, *later):
    encoder = modules.Transformer(str(save_model("bert", folder / "encoder")))
    model = SentenceTransformer(modules=[encoder, *later], device="cpu")
    model.save(str(folder / "model"), create_model_card=False)
    return model, folder / "model"


def chatting(folder):
    """Its template has a file of its own, and only tokenizer.json tells of the first token."""
    tokenizer = build_preprocessor("llama")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(save_model("llama", folder, preprocessor=False))
    return folder


def with_state_space_layers(folder):
    sizes = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
    config = transformers.FalconH1Config(**TOKENS | GROUPED | sizes | {"num_hidden_layers": 1})
    transformers.set_seed(0)
    transformers.FalconH1ForCausalLM(config).save_pretrained(folder)
    build_preprocessor("llama").save_pretrained(folder)
    return folder


def translating(folder):
    """With Marian's tokenizer, which has no tokenizer.json."""
    save_model("marian", folder, preprocessor=False)
    with (folder / "source.spm").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*PROSE.split(". "), *TEXTS, "KILN 6 ' é When?"]),
            model_writer=file,
            vocab_size=120,
            character_coverage=1,
            minloglevel=2,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "source.spm"))
    tokens = ["<unk>", "<pad>", "</s>", *map(pieces.id_to_piece, range(3, len(pieces)))]
    tokens += [f"▁w{number}" for number in range(VOCAB_SIZE - len(tokens))]
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
    paths = (str(folder / name) for name in ("source.spm", "source.spm", "vocab.json"))
    transformers.MarianTokenizer(*paths).save_pretrained(folder)
    return folder


def whispering(folder):
    """It has vocab.json and merges.txt, and no tokenizer.json."""
    save_model("whisper", folder)
    edit_json(folder / "generation_config.json", suppress_tokens=list(range(3, 200)))
    return folder
