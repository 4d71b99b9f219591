"""The time and peak memory of whole jobs: `python -m benchmarks.job --help`.

Exits 1 if a job fails, or takes more than 3 times its fp32 weights and 1.5 GB.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# SmolLM2's architecture and vocabulary, with ten times its parameters.
LARGE_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 21,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# A random model's answers are near ties. Every check still runs, and the first try passes.
ANY_ACCURACY = "top_token_agreement=0,kl_divergence=1000,text_agreement=0"
# The default workloads would be timed for a quarter of an hour, and need less than parity does.
SHORT_WORKLOAD = '{"name": "prefill", "lengths": [128]}'
# Few texts are judged, as more take time and no memory. They are long, and fill two batches.
SAMPLE_TEXTS, LINES_IN_A_TEXT = 16, 8
TIMES_THE_WEIGHTS, SPARE_BYTES = 3, 1.5e9
SAMPLE_SECONDS = 0.05
_SAVE = """
import json, sys, torch, transformers as tf
config = tf.AutoConfig.from_pretrained(sys.argv[1], **json.loads(sys.argv[2]))
torch.manual_seed(0)
with torch.device("cpu" if sys.argv[3:] else "meta"):
    model = tf.AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16)
for folder in sys.argv[3:]:
    model.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(folder)
print(4 * model.num_parameters())
"""


def measure(command: list[str]) -> tuple[int, float, int]:
    """Its exit status, its seconds, and the most that its processes had resident together."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(psutil.Error):  # One of them has just ended.
                tree = (job, *job.children(recursive=True))
                peak = max(peak, sum(process.memory_info().rss for process in tree))
            time.sleep(SAMPLE_SECONDS)
    return job.returncode, time.perf_counter() - start, peak


def few_texts(folder: str) -> str:
    lines = Path(__file__).with_name("texts.txt").read_text(encoding="utf-8").splitlines()
    texts = (
        " ".join(lines[start::SAMPLE_TEXTS][:LINES_IN_A_TEXT]) for start in range(SAMPLE_TEXTS)
    )
    file = Path(folder, "samples.jsonl")
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return str(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["fp32", "int8", "int4"])
    parser.add_argument("--large", action="store_true", help="a random model of 1.4B; needs 18 GB")
    parser.add_argument("--beside", help="the `onnxkiln` command of another version, to run too")
    arguments = parser.parse_args()
    ours, missed = str(Path(sys.executable).with_name("onnxkiln")), False
    with tempfile.TemporaryDirectory() as scratch:
        model, sizes, flags = SMALL, {}, []
        if arguments.large:
            model, sizes, flags = f"{scratch}/large", LARGE_SIZES, ["--workload", SHORT_WORKLOAD]
        save = [sys.executable, "-c", _SAVE, SMALL, json.dumps(sizes), *[model] * arguments.large]
        weights = int(subprocess.check_output(save))
        limit = TIMES_THE_WEIGHTS * weights + SPARE_BYTES
        print(f"{weights / 1e9:.2f} GB of fp32 weights; the limit is {limit / 1e9:.2f} GB")
        for precision in arguments.precisions:
            for program in filter(None, (arguments.beside, ours)):
                with tempfile.TemporaryDirectory(dir=scratch) as output:
                    command = [program, "optimize", model, "-o", output, "--precision", precision]
                    if arguments.large and precision != "fp32":
                        command += ["--accuracy", ANY_ACCURACY, "--samples", few_texts(scratch)]
                    status, seconds, peak = measure(command + flags)
                figures = f"exit {status}, {seconds:.0f} s, {peak / 1e9:.2f} GB"
                print(f"{precision}, {program}: {figures}", flush=True)
                missed |= program == ours and (status != 0 or peak > limit)
    sys.exit(missed)


if __name__ == "__main__":
    main()
