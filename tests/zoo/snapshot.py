"""Save the zoo, with each model's outputs and token ids, under the transformers on the path.

python -m tests.zoo.snapshot FOLDER
"""

import sys
from pathlib import Path

import torch

from tests.zoo import ZOO, build_model, build_preprocessor
from tests.zoo.table import IMAGE_SIZE, MEL_BINS

TEXT = " The kiln, naïvely,  was lit at 6.\n"
LONG = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
ORIGINAL = {"original_max_position_embeddings": 32}
# Beyond the zoo's own entries: the settings that moved or changed their meaning in version 5.
VARIANTS = {name: (name, {}) for name in ZOO} | {
    "llama3-rope": (
        "llama",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            }
            | ORIGINAL
        },
    ),
    "yarn": ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "dynamic-rope": ("mistral", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "longrope": ("phi3", {"rope_scaling": {"type": "longrope"} | LONG} | ORIGINAL),
    "neox-base": ("gpt_neox", {"rotary_emb_base": 50}),
    "falcon-base": ("falcon", {"rope_theta": 50.0}),
    "two-bases": ("modernbert", {"global_rope_theta": 70.0, "local_rope_theta": 20.0}),
    "gemma-relu": ("gemma", {"hidden_act": "relu"}),
    "gemma3": (
        "gemma2",
        {
            "model_type": "gemma3_text",
            "rope_local_base_freq": 20.0,
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": None,
        },
    ),
    "experts": (
        "qwen3",
        {
            "model_type": "qwen3_moe",
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "mt5": ("flan-t5", {"model_type": "mt5"}),
}


def observe(name, model, tokenizer):
    """What must not depend on the version of transformers."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(5, 300, (2, 40), generator=generator)
    shapes = {
        "pixel_values": (2, 3, IMAGE_SIZE, IMAGE_SIZE),
        "input_features": (2, MEL_BINS, 100),
        "input_values": (2, 4000),
    }
    main = model.main_input_name
    inputs = {main: torch.randn(shapes[main], generator=generator) if main in shapes else ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids
    with torch.no_grad():
        seen = {"output": model(**inputs)[0]}
    if ZOO[name].family != "vision":
        seen["ids"] = torch.tensor(tokenizer(TEXT).input_ids)
    return seen


def main(folder):
    for variant, (name, settings) in VARIANTS.items():
        model, preprocessor = build_model(name, **settings), build_preprocessor(name)
        model.save_pretrained(folder / variant)
        preprocessor.save_pretrained(folder / variant)
        tokenizer = getattr(preprocessor, "tokenizer", preprocessor)
        torch.save(observe(name, model, tokenizer), folder / f"{variant}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
