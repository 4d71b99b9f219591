// What this version of transformers.js knows, by the topics of transformers_js.json.
import * as library from "@huggingface/transformers";

const keys = (mappings) => mappings.flatMap((mapping) => [...mapping.keys()]);
const types = (...names) => names.flatMap((n) => keys(library[`AutoModelFor${n}`].MODEL_CLASS_MAPPINGS));
const classes = (base) => Object.keys(library).filter((n) => library[n]?.prototype instanceof base);

// This pipeline takes fewer types than its classes do.
const transcribed = [];
for (const model_type of types("SpeechSeq2Seq", "CTC")) {
  const pipe = new library.AutomaticSpeechRecognitionPipeline({ model: { config: { model_type } } });
  const error = await pipe(new Float32Array(1)).catch(String);
  if (!error.includes("does not support model type")) transcribed.push(model_type);
}

function givesTokenTypes(name) {
  const parts = { normalizer: null, pre_tokenizer: null, post_processor: null, decoder: null };
  const model = { type: "WordPiece", vocab: { a: 0 }, unk_token: "a" };
  return new library[name]({ ...parts, model, added_tokens: [] }, {}).return_token_type_ids;
}

// AutoModel takes a type's first class: an encoder, an encoder-decoder, a decoder, then the heads.
const [encoders, pairs, decoders, ...heads] = library.AutoModel.MODEL_CLASS_MAPPINGS;
const bodies = keys([encoders, decoders]);
const segmenters = types("ImageSegmentation", "SemanticSegmentation", "UniversalSegmentation");
const processors = [library.ImageProcessor, library.FeatureExtractor, library.Processor];

console.log(
  JSON.stringify({
    "audio-classification": types("AudioClassification"),
    "automatic-speech-recognition": transcribed,
    "depth-estimation": types("DepthEstimation"),
    "fill-mask": types("MaskedLM"),
    "image-classification": types("ImageClassification"),
    "image-segmentation": segmenters,
    "image-to-image": types("ImageToImage"),
    "image-to-text": types("Vision2Seq"),
    "object-detection": types("ObjectDetection"),
    "question-answering": types("QuestionAnswering"),
    "semantic-segmentation": segmenters,
    "text-classification": types("SequenceClassification"),
    "text-generation": types("CausalLM"),
    "text2text-generation": types("Seq2SeqLM"),
    "token-classification": types("TokenClassification"),
    "zero-shot-object-detection": types("ZeroShotObjectDetection"),
    "types with a head": keys([pairs, ...heads]).filter((type) => !bodies.includes(type)),
    processors: processors.flatMap(classes),
    "tokenizers with token types": classes(library.PreTrainedTokenizer).filter(givesTokenTypes),
  }),
);
