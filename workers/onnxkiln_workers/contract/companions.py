"""The names of the files that accompany a model's weights, as lower-case patterns."""

VOCABULARIES = (
    *("tokenizer.json", "*vocab*.json", "vocab*.txt", "merges.txt", "dict.txt", "bpe.codes"),
    *("*.model", "*.spm", "*.tokenizer"),
)
SETTINGS = (
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("sentence_*_config.json", "config_sentence_transformers.json"),
)
OTHERS = (
    *("added_tokens.json", "normalizer.json", "emoji.json", "chat_template.*"),
    *("additional_chat_templates/*.jinja", "licen[cs]e*", "notice", "notice.*"),
)
