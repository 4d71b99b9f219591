"""Write a model's config and generation config, as Optimum's loader expects them."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

# They tell where the model lay and how it was loaded, which says nothing about the artifact.
_LOCAL_KEYS = {"_name_or_path", "name_or_path", "_attn_implementation_autoset", "auto_map"}


def save_configs(model: PreTrainedModel, folder: Path) -> None:
    config = deepcopy(model.config)
    if model.can_generate():
        # Loading has moved them to the generation config; left here, they would override it.
        for name in config._get_non_default_generation_parameters():
            setattr(config, name, None)
        # `save_pretrained` would refuse settings that `generate` only warns about.
        write_json(
            folder / "generation_config.json", json.loads(model.generation_config.to_json_string())
        )
    write_json(folder / "config.json", json.loads(config.to_json_string()))


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(_portable(content), indent=2, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def _portable(content: Any) -> Any:
    if isinstance(content, dict):
        return {k: _portable(v) for k, v in content.items() if k not in _LOCAL_KEYS}
    return content
