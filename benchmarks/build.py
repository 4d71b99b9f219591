"""Make one contender's files for one row: `build ROW_NUMBER PROVIDER BUILDER PLAIN OUTPUT`.

Each runs in a process of its own, in its contender's environment. A peer gets its own converter
and default settings unless its function says otherwise, and calibrates on our built-in samples.
Olive's int4 is the passes of `olive optimize`. Its ModelBuilder cannot import the newest genai.
"""

import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environments import LLAMA_SOURCE
from benchmarks.table import CUDA, ROWS, SMOLLM, Model, Row

# For the peers' MatMulNBits. The blocks are those of Olive's own int4 recipe, and only this
# accuracy level, which multiplies in int8, is fast on a CPU.
BLOCK_SIZE, ACCURACY_LEVEL = 32, 4


@dataclass(frozen=True)
class Order:
    row: Row
    provider: str
    plain: Path
    output: Path
    scratch: Path

    @property
    def model(self) -> Model:
        return self.row.model

    @property
    def bits(self) -> int:
        return int(self.row.precision.removeprefix("int"))

    @property
    def graphs(self) -> list[str]:
        """The peers do not look inside a merged decoder, so they get its halves."""
        names = {row.graph(merged=False) for row in ROWS if row.model is self.model}
        if self.model.has_two_stacks and self.row.precision != "fp32":
            names |= {"encoder_model.onnx", "decoder_model.onnx"}  # for the accuracy
        return sorted(names)


def plain(order: Order) -> None:
    from optimum.exporters.onnx import main_export

    model = order.model
    task = f"{model.task}-with-past" if model.is_decoder else model.task
    main_export(model.hub_id, order.output, task, library_name="transformers")


def ours(order: Order) -> None:
    _job(order, "--logits", order.model.logits)


def ours_for_genai(order: Order) -> None:
    _job(order, "--target", "genai")


def _job(order: Order, *flags: str) -> None:
    order.output.rmdir()
    command = [Path(sys.executable).with_name("onnxkiln"), "optimize", order.model.hub_id]
    options = ["--task", order.model.task, "--precision", order.row.precision, "--no-benchmark"]
    subprocess.run(
        [*command, *options, *flags, "--provider", order.provider, "-o", order.output], check=True
    )


def ours_unchecked(order: Order) -> None:
    """The job's stages but for verify and benchmark, whose cost is not the export's to compare."""
    from onnxkiln_workers.contract.graphs import PASS_NAMES
    from onnxkiln_workers.contract.request import OptimizeRequest
    from onnxkiln_workers.exporters.bundle.folder import Bundle
    from onnxkiln_workers.exporters.bundle.manifest import Manifest
    from onnxkiln_workers.exporters.checkpoint.hub import open_repository
    from onnxkiln_workers.exporters.optimum import producer
    from onnxkiln_workers.exporters.optimum.resolve import resolve
    from onnxkiln_workers.pipeline.optimize.graphs import optimize
    from onnxkiln_workers.pipeline.package.report import list_files
    from onnxkiln_workers.targets import TARGETS

    model, output, bundle = order.model, order.output, Bundle(order.scratch / "bundle")
    request = OptimizeRequest(model_id=model.hub_id, task=model.task)
    repository = open_repository(request, lambda event: None)
    checkpoint = resolve(request, repository, order.scratch / "checkpoint")
    source = checkpoint.load()
    producer.export(checkpoint, source, bundle)
    graphs, last = producer.exported_graphs(source, bundle), model.logits == "last"
    manifest = Manifest("optimum", checkpoint.source, graphs, (), {}, "", last_logits=last)
    bundle.write("manifest", manifest, Manifest)
    output.rmdir()
    if error := optimize(bundle, PASS_NAMES, TARGETS[order.provider], output).error:
        raise error
    list_files(output)


def onnxruntime_optimizer(order: Order) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    for name in order.graphs:
        source, on_gpu = str(order.plain / name), order.provider == CUDA
        optimized = optimize_model(source, *order.model.family, use_gpu=on_gpu)
        optimized.save_model_to_file(str(order.output / name))


def onnxslim(order: Order) -> None:
    from onnxslim import slim

    for name in order.graphs:
        slim(str(order.plain / name), str(order.output / name))


def genai_builder(order: Order) -> None:
    options = ["-p", order.row.precision, "-e", order.provider, "-c", str(order.scratch)]
    sys.argv = ["builder", "-i", _checkpoint(order.model), "-o", str(order.output), *options]
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")


def quantize_dynamic(order: Order) -> None:
    from onnxruntime import quantization

    for name in order.graphs:
        quantization.quantize_dynamic(_preprocessed(order, name), order.output / name)


def quantize_static(order: Order, **options: object) -> None:
    """It calibrates on our own built-in images, so that both sides see the same."""
    from onnxruntime import quantization
    from transformers import AutoImageProcessor

    from onnxkiln_workers.samples import built_in
    from onnxkiln_workers.samples.media import decode_image

    process = AutoImageProcessor.from_pretrained(order.plain)
    feeds = (dict(process(decode_image(f), return_tensors="np")) for f in built_in("images").files)

    class Images(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    for name in order.graphs:
        source = _preprocessed(order, name)
        quantization.quantize_static(source, order.output / name, Images(), **options)


def quantize_static_per_channel(order: Order) -> None:
    """With 7-bit weights, which cannot saturate on a CPU without VNNI."""
    from onnxruntime.quantization import QuantType

    quantize_static(order, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8)


def ctranslate2(order: Order) -> None:
    from ctranslate2.converters import TransformersConverter

    converter = TransformersConverter(order.model.hub_id, copy_files=["tokenizer.json"])
    converter.convert(str(order.output), quantization=order.row.precision, force=True)


def llama_cpp(order: Order) -> None:
    import llama_cpp as llama

    whole, settings = order.scratch / "whole.gguf", llama.llama_model_quantize_default_params()
    script = Path(sys.prefix, LLAMA_SOURCE, "convert_hf_to_gguf.py")
    options = ["--outtype", "f32", "--outfile", whole]
    subprocess.run([sys.executable, script, _checkpoint(order.model), *options], check=True)
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_Q{order.bits}_0")
    if llama.llama_model_quantize(bytes(whole), bytes(order.output / "model.gguf"), settings):
        raise RuntimeError("llama.cpp could not quantize the model.")


def block_quantizer(order: Order) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    for name in order.graphs:
        quantizer = MatMulNBitsQuantizer(
            str(_preprocessed(order, name)),
            bits=order.bits,
            block_size=BLOCK_SIZE,
            is_symmetric=True,
            accuracy_level=ACCURACY_LEVEL,
        )
        quantizer.process()
        quantizer.model.save_model_to_file(str(order.output / name))


def _preprocessed(order: Order, name: str) -> Path:
    """Without this step, a tied output head hides behind a Transpose and stays in fp32."""
    from onnxruntime.quantization.shape_inference import quant_pre_process

    # Symbolic shape inference gives up on some of these exports, such as MiniLM's.
    quant_pre_process(order.plain / name, order.scratch / name, skip_symbolic_shape=True)
    return order.scratch / name


def olive(order: Order) -> None:
    from olive import run

    for name in order.graphs:
        source, passes = _olive_recipe(order, name)
        result = order.scratch / name
        config = {
            "input_model": source,
            "passes": {each["type"].lower(): each for each in passes},
            "cache_dir": str(order.scratch / "cache"),
            "output_dir": str(result.with_suffix("")),
        }
        run(config)
        (graph,) = result.with_suffix("").rglob("*.onnx")
        for data in graph.parent.glob("*.data"):
            shutil.move(data, order.output)
        shutil.move(graph, order.output / name)


def _olive_recipe(order: Order, name: str) -> tuple[dict, list[dict]]:
    """The model to start from, and the passes."""
    blocks = {
        "type": "OnnxBlockWiseRtnQuantization",
        "bits": order.bits,
        "block_size": BLOCK_SIZE,
        "accuracy_level": ACCURACY_LEVEL,
    }
    if order.model is SMOLLM:
        source = {"type": "HfModel", "model_path": _checkpoint(order.model)}
        if order.bits == 8:
            return source, [{"type": "ModelBuilder", "precision": "fp32"}, blocks]
        # The passes of `olive optimize --precision int4`.
        gptq = {"type": "Gptq", "bits": 4, "sym": True, "group_size": BLOCK_SIZE}
        builder = {
            "type": "ModelBuilder",
            "precision": "int4",
            "int4_block_size": BLOCK_SIZE,
            "int4_accuracy_level": ACCURACY_LEVEL,
            "int4_op_types_to_quantize": ["MatMul", "Gather"],
        }
        return source, [gptq | {"data_config": _olive_calibration(source["model_path"])}, builder]
    family = dict(zip(("model_type", "num_heads", "hidden_size"), order.model.family, strict=True))
    fusion = {"type": "OrtTransformersOptimization", **family}
    quantizer = blocks if order.model.is_decoder else {"type": "OnnxDynamicQuantization"}
    return {"type": "ONNXModel", "model_path": str(order.plain / name)}, [fusion, quantizer]


def _olive_calibration(checkpoint: str) -> dict:
    """Our own built-in texts in place of WikiText, so that both sides calibrate on the same."""
    from olive.data.registry import Registry
    from transformers import AutoTokenizer

    from onnxkiln_workers.samples import built_in

    @Registry.register_dataset()
    def built_in_texts() -> list:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        encoded = (tokenizer(text, return_tensors="pt") for (text,) in built_in("text").texts)
        return [({name: rows[0] for name, rows in each.items()}, 0) for each in encoded]

    return {"name": "calibration", "load_dataset_config": {"type": "built_in_texts"}}


def _checkpoint(model: Model) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(model.hub_id, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def main() -> None:
    number, provider, builder, source, output = sys.argv[1:]
    # Some peers leave files in the current folder.
    with tempfile.TemporaryDirectory(dir=Path(output).parent) as scratch, chdir(scratch):
        folders = map(Path, (source, output, scratch))
        globals()[builder](Order(ROWS[int(number)], provider, *folders))
    # Not getrusage, whose peak includes the parent's.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    Path(output, "peak_bytes").write_text(str(int(peak[1]) * 1024))


if __name__ == "__main__":
    main()
