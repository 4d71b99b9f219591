"""The optimize stage: run the passes over each exported graph, and save the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from transformers import PretrainedConfig

from onnxkiln_workers.contract.graphs import GraphReport, PassName, Provider
from onnxkiln_workers.passes.options import PassOptions
from onnxkiln_workers.passes.run import count_operators, run_passes
from onnxkiln_workers.passes.tokens.last import keep_last_token
from onnxkiln_workers.pipeline.optimize.first_cache import accept_the_loaders_cache
from onnxkiln_workers.pipeline.runtime.graph_files import load_graph, save_graph
from onnxkiln_workers.pipeline.runtime.machine import release_free_memory
from onnxkiln_workers.targets import TARGETS


def optimize_graphs(
    exported: Sequence[Path],
    folder: Path,
    passes: Sequence[PassName],
    config: PretrainedConfig,
    provider: Provider,
    last_logits: bool = False,
) -> list[GraphReport]:
    """Write each graph into `folder` under its own name, holding one in memory at a time."""
    return [
        _optimize(path, folder / path.name, passes, config, provider, last_logits)
        for path in exported
    ]


def _optimize(
    source: Path,
    target: Path,
    passes: Sequence[PassName],
    config: PretrainedConfig,
    provider: Provider,
    last_logits: bool,
) -> GraphReport:
    model = load_graph(source)
    if last_logits:
        keep_last_token(model, "logits")
    report = run_passes(model, passes, pass_options(config, source.name, provider), source.name)
    # After the passes, which learn the head count from the cache's declared shape.
    if accept_the_loaders_cache(model, config):
        report.operators_after = count_operators(model)
        report.nodes_after = sum(report.operators_after.values())
    release_free_memory()  # Saving holds the weights three times over, and is the job's peak.
    save_graph(model, target)
    return report


def pass_options(config: PretrainedConfig, file: str, provider: Provider) -> PassOptions:
    """The config's head count and width for the stack in `file`, where it has one of each."""
    options = PassOptions(TARGETS[provider], is_one_stack=not config.is_encoder_decoder)
    stack = "decoder" if file.startswith("decoder") else "encoder"
    if isinstance(inner := getattr(config, stack, None), PretrainedConfig):
        config = inner
    heads = getattr(config, f"{stack}_attention_heads", None)
    heads = heads or getattr(config, "num_attention_heads", None)
    width = getattr(config, "hidden_size", None)
    if not isinstance(heads, int) or not isinstance(width, int):
        return options
    head_size = getattr(config, "head_dim", None) or getattr(config, "d_kv", None)
    return replace(options, num_heads=heads, hidden_size=heads * head_size if head_size else width)
