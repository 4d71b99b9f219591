// Run the model card's snippet, then give the pipeline that it loaded each case in order.json.
// What it gave goes to result.json. A tensor's data lies in a file of its own.
import { readFileSync, writeFileSync } from "node:fs";

const beside = (name) => new URL(name, import.meta.url);
const order = JSON.parse(readFileSync(beside("order.json"), "utf8"));
const ARRAYS = {
  float32: Float32Array,
  float16: Uint16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  bool: Uint8Array,
};
let library;
let written = 0;

const mapped = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));

function read({ type, dims, file }) {
  const { buffer } = new Uint8Array(readFileSync(beside(file)));
  return new library.Tensor(type, new ARRAYS[type](buffer), dims);
}

function write({ type, dims, data }) {
  const file = `output-${written++}`;
  writeFileSync(beside(file), data);
  return { type, dims, file };
}

async function attempt(action) {
  try {
    return { value: await action() };
  } catch (error) {
    return { error: String(error?.message ?? error) };
  }
}

// The library's own loop, with its caches and positions, but led along the case's tokens.
async function generate(model, inputs, { prompt, later }) {
  const steps = [];
  const lead = new library.LogitsProcessorList();
  lead.push((_, scores) => {
    later[steps.length - 1]?.forEach((token, row) => (scores[row].data.fill(-Infinity)[token] = 0));
    return scores;
  });
  if (prompt) model.forward_params.push("decoder_input_ids"); // Some classes would drop it.
  const forward = model.forward;
  model.forward = async (feed) => {
    const outputs = await forward.call(model, feed);
    steps.push({ logits: write(outputs.logits.slice(null, [-1, null], null)) });
    return outputs;
  };
  try {
    await model.generate({
      ...inputs,
      ...(prompt && { decoder_input_ids: prompt }),
      max_new_tokens: later.length + 1,
      do_sample: false,
      num_beams: 1,
      eos_token_id: null,
      bad_words_ids: null,
      return_timestamps: false,
      logits_processor: lead,
    });
  } finally {
    model.forward = forward;
  }
  return steps;
}

async function answer(pipe, { inputs, outputs, decoding, tower }) {
  const feed = mapped(inputs, read);
  if (decoding) return generate(pipe.model, feed, decoding);
  const model = tower
    ? await library.AutoModel.from_pretrained(".", { model_file_name: tower })
    : pipe.model;
  const got = await model.forward(feed);
  return [Object.fromEntries(outputs.filter((n) => n in got).map((n) => [n, write(got[n])]))];
}

function tokenize(tokenizer, { texts, messages, ids }) {
  if (ids) return tokenizer.decode(ids, { skip_special_tokens: true }).trim();
  const options = { return_tensor: false };
  if (texts) return tokenizer(texts[0], { ...options, text_pair: texts[1] ?? null });
  const chat = { tokenize: false, add_generation_prompt: true };
  const prompt = tokenizer.apply_chat_template(messages, chat);
  return tokenizer(prompt, { ...options, add_special_tokens: false });
}

async function check() {
  const loading = await attempt(async () => (library = await import("@huggingface/transformers")));
  if (loading.error) return { unusable: loading.error };
  library.env.allowRemoteModels = false;
  const snippet = await attempt(() => import(beside("snippet.mjs")));
  if (snippet.error) return { snippet: snippet.error };
  const { pipe } = snippet.value;
  const result = { texts: [], cases: [] };
  for (const each of order.texts) result.texts.push(await attempt(() => tokenize(pipe.tokenizer, each)));
  for (const each of order.cases) result.cases.push(await attempt(() => answer(pipe, each)));
  return result;
}

writeFileSync(beside("result.json"), JSON.stringify(await check()));
