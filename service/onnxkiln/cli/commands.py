"""The commands and their flags. Each imports its work late, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from onnxkiln.cli import flags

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
@flags.with_request_flags
def optimize(
    model: flags.Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The folder for the artifact.")
    ],
    fields: dict[str, Any],
    markdown: flags.Markdown = None,
    json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Optimize, check and benchmark a model: a checkpoint, which is exported first, or ONNX."""
    from onnxkiln.cli.local_runs import run_optimize

    run_optimize(model, fields, output, markdown, as_json=json, verbose=verbose)


@app.command()
@flags.with_request_flags
def submit(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A Hub id or URL, a path on the server, an upload's id, or an ONNX file or folder "
            "here, which is uploaded.",
        ),
    ],
    url: Annotated[
        str,
        Option("--url", metavar="URL", envvar="ONNXKILN_URL", help="The service's root."),
    ],
    wait: Annotated[
        bool, Option("--wait", help="Follow the job, and exit 1 if it or a gate fails.")
    ] = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Wait, and download the artifact to there."),
    ] = None,
    *,
    fields: dict[str, Any],
    max_regression: Annotated[
        float | None,
        Option(metavar="X", help="Gate: the most slowdown since the last good commit; 0.05 is 5%."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Run it again even if the service could reuse a result.")
    ] = False,
    callback_url: Annotated[
        str | None, Option(metavar="URL", help="Where the service posts the job when it has ended.")
    ] = None,
    markdown: flags.Markdown = None,
    reconnect_seconds: Annotated[
        float,
        Option(
            metavar="S",
            min=0,
            help="How long to wait for a service that is away or full, or for a push that fails.",
        ),
    ] = 300,
    json: Annotated[
        bool, Option("--json", help="Print the job, alone, on standard output.")
    ] = False,
) -> None:
    """Start a job on a service. The key is read from ONNXKILN_API_KEY."""
    from onnxkiln.cli.submit import run_submit

    gates = flags.gates(**fields["gates"] or {}, max_regression=max_regression)
    run_submit(
        model,
        fields | {"gates": gates, "force": force, "callback_url": callback_url},
        url,
        wait=wait,
        output=output,
        markdown=markdown,
        reconnect_seconds=reconnect_seconds,
        as_json=json,
    )


@app.command()
def rewrite(
    source: Annotated[Path, Argument(metavar="IN.onnx", help="The graph to rewrite.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")
    ],
    passes: flags.Passes = None,
    skip_passes: flags.SkipPasses = None,
    provider: flags.Provider = "cpu",
    target: Annotated[
        str, Option(metavar="onnxruntime|onnx", help="With onnx, standard operators alone.")
    ] = "onnxruntime",
    min_onnxruntime: flags.MinOnnxruntime = None,
    samples: Annotated[
        str | None, Option(metavar="FILE.npz", help="Real inputs for the check, by name.")
    ] = None,
    num_heads: Annotated[
        int | None, Option(metavar="N", help="Attention heads, where the shapes do not tell.")
    ] = None,
    hidden_size: Annotated[
        int | None, Option(metavar="N", help="Hidden size, where the shapes do not tell.")
    ] = None,
    json: flags.Json = False,
    verbose: flags.Verbose = False,
) -> None:
    """Run the graph passes on an ONNX file, and check the result.

    skip-padding zeroes the outputs at padded positions, so it runs only when --passes names it.
    """
    from onnxkiln.cli.local_runs import run_rewrite

    fields = {
        "passes": flags.pass_selection(passes, skip_passes),
        "provider": provider,
        "consumer": target,
        "min_onnxruntime": min_onnxruntime,
        "num_heads": num_heads,
        "hidden_size": hidden_size,
    }
    run_rewrite(source, output, fields, samples, as_json=json, verbose=verbose)


@app.command()
def publish(
    folder: Annotated[Path, Argument(metavar="DIR", help="An artifact, as `optimize` wrote it.")],
    repository: Annotated[str, Argument(metavar="OWNER/NAME", help="Where it goes on the Hub.")],
) -> None:
    """Push an artifact to the Hub, as --publish does, without judging any gates.

    It sends the report and the files that this lists, provided that none has changed. The token is
    ONNXKILN_PUBLISH_TOKEN, else HF_TOKEN, else the one that `hf auth login` saved.
    """
    from onnxkiln.cli.publishing import run_publish

    run_publish(folder, repository)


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
    from onnxkiln.cli.daemons import run_server

    run_server(host, port, workers, allow_anonymous)


@app.command()
def worker() -> None:
    """Run a service's jobs. It shares the service's ONNXKILN_HOME, or its database and storage."""
    from onnxkiln.cli.daemons import run_lone_worker

    run_lone_worker()


@app.command()
def prepare() -> None:
    """Install transformers 5 now, for a machine that will be offline. Prints its folder."""
    from onnxkiln_workers.exporters.checkpoint.transformers5 import environment

    typer.echo(environment.prepare())
