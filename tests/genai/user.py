"""`user.py FOLDER ORDER ANSWER`: use an artifact in onnxruntime-genai, as docs/genai.md says."""

import json
import sys
from pathlib import Path

import onnxruntime_genai as og

folder, order, answer = sys.argv[1], json.loads(sys.argv[2]), Path(sys.argv[3])
model, tokenizer = og.Model(folder), og.Tokenizer(folder)


def start(rows):
    params = og.GeneratorParams(model)
    params.set_search_options(batch_size=rows, do_sample=False, min_length=120, max_length=120)
    return og.Generator(model, params)


def go_on(generator, rows):
    for _ in range(order["count"]):
        generator.generate_next_token()
    return [generator.get_sequence(row)[-order["count"] :].tolist() for row in range(rows)]


texts = order["texts"]
batch = start(len(texts))
batch.append_tokens(tokenizer.encode_batch(texts))
chat, turns = start(1), []
for text in texts:
    chat.append_tokens(tokenizer.encode(text))
    turns += go_on(chat, 1)
    chat.get_logits()  # The turn was cut short, so its last token is not in the cache yet.
answer.write_text(json.dumps({"batch": go_on(batch, len(texts)), "turns": turns}))
