"""The head count and head size that Optimum's loader takes a model's cache to have."""

import tempfile
from copy import deepcopy
from pathlib import Path

import onnx_ir as ir
import onnxruntime
from optimum.onnxruntime import ORTModelForCausalLM
from optimum.onnxruntime.modeling_seq2seq import ORTDecoderForSeq2Seq
from transformers import PretrainedConfig

from onnxkiln_workers.exporters.inputs.cases import Sampler, parity_cases
from onnxkiln_workers.exporters.optimum.torch_model import TorchModel
from onnxkiln_workers.exporters.pytorch.reference import answers_of


def guesses_the_cache_right(source: TorchModel) -> bool:
    """Against the cache that the PyTorch model itself returns; false where that cannot be seen."""
    sampler = Sampler(source, {"input_ids", "attention_mask"})
    try:
        calls = answers_of(source, sampler.signature, parity_cases(sampler)[0], sampler.names)
    except MemoryError:
        raise
    except Exception:
        return False
    shapes = [found.shape for name, found in calls[-1].items() if name.startswith("present.")]
    guess = guessed_cache(source.config, merged=sampler.signature.decoder == "cross")
    return all(shape[1::2] == guess for shape in shapes)


def guessed_cache(config: PretrainedConfig, merged: bool) -> tuple[int, int] | None:
    """Ask the loader itself, on a graph with no weights. None where it makes no single guess."""
    tokens = ir.val("input_ids", ir.DataType.INT64, ["batch_size", "sequence_length"])
    copy = ir.node("Identity", [tokens], outputs=[ir.val("logits", tokens.dtype, tokens.shape)])
    graph = ir.Graph([tokens], copy.outputs, nodes=[copy], opset_imports={"": 18}, name="probe")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        ir.save(ir.Model(graph, ir_version=9), path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        try:
            if merged:
                loader = ORTDecoderForSeq2Seq(deepcopy(config), session)
                return loader.num_attention_heads, loader.embed_size_per_head
            loader = ORTModelForCausalLM(config=deepcopy(config), session=session)
            return loader.num_key_value_heads, loader.embed_size_per_head
        except AttributeError:
            return None
