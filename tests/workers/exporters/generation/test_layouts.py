"""The loader on small graphs whose next token is a sum over all that they were fed."""

import json
import subprocess
import sys

import numpy as np
import pytest

from onnxkiln_workers.exporters.generation.check import add_loader
from onnxkiln_workers.exporters.generation.onnx_generation import load
from tests.workers.pipeline.foreign import parsed

WORDS = 101
IDS = np.array([[5, 9, 4, 7], [50, 50, 8, 3]])
MASK = np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
CONSTANTS = f"""
    one = Constant<value_ints=[1]>()  last = Constant<value_ints=[-1]>()
    two_back = Constant<value_ints=[-2]>()  end = Constant<value_ints=[999]>()
    around = Constant<value_ints=[1, 3]>()  inner = Constant<value_ints=[1, 2, 3]>()
    words = Constant<value_int={WORDS}>()  off_on = Constant<value_floats=[0.0, 1.0]>()
"""
# From `total`, which is (batch).
LOGITS = """
    whole = Cast<to=7>(total)  word = Mod(whole, words)  row = Unsqueeze(word, one)
    logits = OneHot(row, words, off_on)
"""


def cached(name, past, present, heads, width):
    """Append the new tokens to a cache, and sum it as `name`."""
    return f"""
        {name}_shape = Constant<value_ints=[1, {heads}, 1, {width}]>()
        {name}_new = Expand(spread, {name}_shape)
        "{present}" = Concat<axis=2>("{past}", {name}_new)
        {name} = ReduceSum<keepdims=0>("{present}", inner)
    """


def continued(rows, rule, count=5):
    rows = [list(row) for row in rows]
    for _ in range(count):
        rows = [[*row, rule(index, row) % WORDS] for index, row in enumerate(rows)]
    return [row[-count:] for row in rows]


@pytest.fixture
def uncached(tmp_path):
    """The next token is the sum of the real ones."""
    parsed(
        tmp_path / "model.onnx",
        f"""(int64[b, n] input_ids, int64[b, n] attention_mask) => (float[b, 1, {WORDS}] logits) {{
            {CONSTANTS}
            real = Mul(input_ids, attention_mask)  total = ReduceSum<keepdims=0>(real, one)
            {LOGITS}
        }}""",
    )
    return tmp_path


def test_a_decoder_without_a_cache_reads_everything_again(uncached):
    tokens = load(uncached).generate(IDS, attention_mask=MASK, max_new_tokens=5)
    assert tokens[:, :4].tolist() == IDS.tolist()
    assert tokens[:, 4:].tolist() == continued([[5, 9, 4, 7], [8, 3]], lambda _, row: sum(row))


def test_uneven_caches_and_fixed_states_are_carried_from_step_to_step(tmp_path):
    parsed(
        tmp_path / "model.onnx",
        f"""(
            int64[b, n] input_ids, int64[b, t] attention_mask, int64[b, n] position_ids,
            float[b, 2, p, 3] "past_key_values.1.key", float[b, 1, p, 5] "past_key_values.1.value",
            float[b, 2] "past_conv.0", float[b] "past_recurrent.2.1"
        ) => (
            float[b, 1, {WORDS}] logits,
            float[b, 2, t, 3] "present.1.key", float[b, 1, t, 5] "present.1.value",
            float[b, 2] "present_conv.0", float[b] "present_recurrent.2.1"
        ) {{
            {CONSTANTS}
            count = Shape<start=1>(input_ids)  start = Neg(count)
            mask = Slice(attention_mask, start, end, one)
            real = Mul(input_ids, mask)  new = Cast<to=1>(real)  spread = Unsqueeze(new, around)
            {cached("keys", "past_key_values.1.key", "present.1.key", 2, 3)}
            {cached("values", "past_key_values.1.value", "present.1.value", 1, 5)}
            window = Concat<axis=1>("past_conv.0", new)
            "present_conv.0" = Slice(window, two_back, end, one)
            recent = ReduceSum<keepdims=0>("present_conv.0", one)
            places = Cast<to=1>(position_ids)  added = ReduceSum<keepdims=0>(places, one)
            "present_recurrent.2.1" = Add("past_recurrent.2.1", added)
            total = Sum(keys, values, recent, "present_recurrent.2.1")
            {LOGITS}
        }}""",
    )
    tokens = load(tmp_path).generate(input_ids=IDS, attention_mask=MASK, max_new_tokens=5)
    assert tokens[:, 4:].tolist() == continued(
        [[5, 9, 4, 7], [8, 3]],
        lambda _, row: (6 + 5) * sum(row) + sum(row[-2:]) + sum(range(len(row))),
    )


def test_an_encoder_may_write_the_cross_attentions_cache(tmp_path):
    parsed(
        tmp_path / "encoder_model.onnx",
        f"""(int64[b, s] input_ids, int64[b, s] attention_mask)
            => (float[b, s, 1] last_hidden_state, float[b, 1, s, 1] "present.0.encoder.key") {{
            {CONSTANTS}
            real = Mul(input_ids, attention_mask)  read = Cast<to=1>(real)
            last_hidden_state = Unsqueeze(read, last)
            "present.0.encoder.key" = Unsqueeze(read, around)
        }}""",
    )
    parsed(
        tmp_path / "decoder_model.onnx",
        f"""(
            int64[b, n] input_ids, int64[b, s] encoder_attention_mask,
            float[b, 2, p, 1] "past_key_values.0.decoder.key",
            float[b, 1, s, 1] "past_key_values.0.encoder.key"
        ) => (float[b, 1, {WORDS}] logits, float[b, 2, t, 1] "present.0.decoder.key") {{
            {CONSTANTS}
            new = Cast<to=1>(input_ids)  spread = Unsqueeze(new, around)
            {cached("own", "past_key_values.0.decoder.key", "present.0.decoder.key", 2, 1)}
            cross = ReduceSum<keepdims=0>("past_key_values.0.encoder.key", inner)
            mask = Cast<to=1>(encoder_attention_mask)  length = ReduceSum<keepdims=0>(mask, one)
            total = Sum(own, cross, length)
            {LOGITS}
        }}""",
    )
    (tmp_path / "config.json").write_text('{"decoder_start_token_id": 6}')
    tokens = load(tmp_path).generate(IDS, attention_mask=MASK, max_new_tokens=5)
    assert tokens[:, 0].tolist() == [6, 6]
    assert tokens[:, 1:].tolist() == continued(
        [[6], [6]], lambda index, row: 2 * sum(row) + (25 + 4, 11 + 2)[index]
    )


def test_a_lone_decoder_may_be_named_as_one_of_two(uncached):
    (uncached / "model.onnx").rename(uncached / "decoder_model_merged.onnx")
    assert load(uncached).generate([[2, 3]], max_new_tokens=2).tolist() == [[2, 3, 5, 10]]


def test_a_row_is_padded_after_its_end_and_the_last_end_stops_the_batch(uncached):
    settings = {"eos_token_id": [2, 24], "pad_token_id": 0}
    (uncached / "generation_config.json").write_text(json.dumps(settings))
    assert load(uncached).generate([[1], [6]]).tolist() == [[1, 1, 2, 0], [6, 6, 12, 24]]


def test_a_stream_and_a_streamer_get_each_token_as_it_comes(uncached):
    model, calls = load(uncached), []
    assert next(model.stream([[2], [3]], max_new_tokens=10**9)).tolist() == [2, 3]

    class Streamer:
        def put(self, tokens):
            calls.append(tokens.tolist())

        def end(self):
            calls.append("end")

    model.generate([[2]], max_new_tokens=2, streamer=Streamer())
    assert calls == [[[2]], [2], [4], "end"]


def test_settings_that_are_not_followed_are_named(uncached):
    settings = {"num_beams": 4, "typical_p": 1.0, "newer_idea": 3, "length_penalty": 2.0}
    (uncached / "generation_config.json").write_text(json.dumps(settings))
    with pytest.warns(UserWarning, match="not followed: max_time, newer_idea, num_beams.$"):
        load(uncached).generate([[2]], max_time=1.0)


def test_padding_on_the_right_is_warned_of(uncached):
    with pytest.warns(UserWarning, match="padding_side"):
        load(uncached).generate(IDS, attention_mask=MASK[:, ::-1])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"input_ids": None}, ValueError, "needs input_ids"),
        ({"input_ids": [1, 2]}, ValueError, r"shape \(batch, length\)"),
        ({"attention_mask": [[1]]}, ValueError, "attention_mask is"),
        ({"max_length": 4}, ValueError, "No room"),
        ({"do_sample": True, "temperature": 0}, ValueError, "temperature"),
        ({"max_tokens": 4}, TypeError, "max_tokens"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(uncached, given, error, message):
    with pytest.raises(error, match=message):
        load(uncached).generate(**{"input_ids": IDS} | given)


def test_a_folder_without_a_decoder_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds none of"):
        load(tmp_path)


def test_the_file_needs_numpy_and_onnxruntime_alone(uncached):
    add_loader(uncached)
    script = (
        "import sys, numpy.random, onnxruntime\n"
        "packages = lambda: {name.split('.')[0] for name in sys.modules}\n"
        "before = packages() | sys.stdlib_module_names\n"
        "from onnx_generation import load\n"
        "tokens = load().generate([[2, 3]], max_new_tokens=1)\n"
        "print(tokens.tolist(), *packages() - before)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=uncached, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[[2, 3, 5]] onnx_generation", done.stderr
