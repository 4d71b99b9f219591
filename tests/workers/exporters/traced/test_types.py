"""Whole jobs on tiny models of transformers 5, which between them have every mechanism."""

import pytest

from benchmarks.coverage.page import write_page
from benchmarks.coverage.sweep import sweep

pytestmark = pytest.mark.wide

TYPES = {
    "encoders": "eurobert nomic_bert jina_embeddings_v3 gte",
    "windows and shared caches": "gemma4_text gemma3n_text modernbert-decoder ministral3 exaone4",
    "convolution": "lfm2",
    "linear attention": "qwen3_5 qwen3_next",
    "Mamba": "granitemoehybrid mamba2 falcon_h1",
    "latent attention": "deepseek_v2 minicpm3",
    "experts": "qwen3_5_moe_text gpt_oss olmoe glm4_moe",
    "the text of a multimodal model": "mistral3",
    "encoder-decoders": "t5gemma canary",
    "images": "dinov3_vit siglip2 ijepa",
    "speech": "parakeet_ctc lasr_ctc parakeet_encoder",
}
NAMES = " ".join(TYPES.values()).split()


@pytest.fixture(scope="module")
def results():
    return {result["type"]: result for result in sweep([*NAMES, "llama", "made_up"], 1)}


@pytest.mark.parametrize("name", NAMES)
def test_it_has_parity_and_every_block_is_fused(results, name):
    result = results[name]
    assert result.get("route") == ("optimum" if name == "gpt_oss" else "traced"), result
    assert (result["unfused"], result["dropped"]) == ([], [])
    assert result["blocks"] or name == "mamba2"


def test_the_page_counts_only_types_with_parity(results, tmp_path):
    write_page(tmp_path / "page.md", [results[name] for name in ("llama", "lfm2", "made_up")])
    assert "| With parity | 2: 1 through Optimum, 1 traced |" in (tmp_path / "page.md").read_text()
    assert (tmp_path / "page.csv").read_text().splitlines()[-2:] == [
        "llama,parity,text-generation,optimum,2 of 2,",
        "made_up,no class,,,,",
    ]
