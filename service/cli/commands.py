"""The commands and their flags. Each imports its work late, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from service.cli import flags

app = typer.Typer(
    help="A Hugging Face model id in; a fused, checked and benchmarked ONNX artifact out.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Print the version and exit.")] = False,
) -> None:
    if version:
        from importlib import metadata

        typer.echo(f"onnxkiln {metadata.version('onnxkiln')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)


@app.command()
def optimize(
    model: flags.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder for the artifact.")
    ],
    task: flags.Task = None,
    revision: flags.Revision = None,
    precision: flags.Precision = "fp32",
    provider: flags.Provider = "cpu",
    passes: flags.Passes = None,
    skip_passes: flags.SkipPasses = None,
    workload: flags.Workloads = None,
    json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Export, optimize, check and benchmark a model."""
    from service.cli.optimize import run_optimize

    fields = {
        "task": task,
        "revision": revision,
        "precision": precision,
        "provider": provider,
        "passes": flags.pass_selection(passes, skip_passes),
        "workloads": flags.workloads(workload),
    }
    run_optimize(model, fields, output, as_json=json, verbose=verbose)


@app.command()
def rewrite(
    source: Annotated[Path, Argument(metavar="IN.onnx", help="The graph to rewrite.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")
    ],
    passes: flags.Passes = None,
    skip_passes: flags.SkipPasses = None,
    provider: flags.Provider = "cpu",
    num_heads: Annotated[
        int | None, Option(metavar="N", help="Attention heads, where the shapes do not tell.")
    ] = None,
    hidden_size: Annotated[
        int | None, Option(metavar="N", help="Hidden size, where the shapes do not tell.")
    ] = None,
    json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Run the graph passes on an ONNX file, and check the result."""
    from service.cli.rewrite import run_rewrite

    fields = {
        "passes": flags.pass_selection(passes, skip_passes),
        "provider": provider,
        "num_heads": num_heads,
        "hidden_size": hidden_size,
    }
    run_rewrite(source, output, fields, as_json=json, verbose=verbose)


@app.command()
def serve(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", min=0, max=65535, help="0 picks a free one.")] = 8000,
    workers: Annotated[
        int, Option(metavar="N", min=0, max=64, help="Jobs at a time; 0 serves the API only.")
    ] = 1,
    allow_anonymous: Annotated[
        bool, Option("--allow-anonymous", help="Listen beyond loopback even without API keys.")
    ] = False,
) -> None:
    """Start the REST service."""
    from service.cli.daemons import run_server

    run_server(host, port, workers, allow_anonymous)


@app.command()
def worker() -> None:
    """Run the jobs of a service that has the same ONNXKILN_HOME."""
    from service.cli.daemons import run_lone_worker

    run_lone_worker()
