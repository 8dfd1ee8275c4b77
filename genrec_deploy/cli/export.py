"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result


def run_command(
    checkpoint: Annotated[Path, Argument(help="A checkpoint, or a module's factory, such as my_models:build_spec.")],
    target: options.Target,
    output: options.OutputPath,
    device: options.ExportDevice = None,
    precision: options.Precision = "fp32",
    beam: Annotated[int | None, Option(help="The beam width, and the largest k.  [default: 50]")] = None,
    max_batch: Annotated[
        int | None, Option(help="Requests per graph call; a larger batch is split.  [default: 64; 32 for a ranker]")
    ] = None,
    max_candidates: Annotated[
        int | None, Option(help="Candidates per graph call; a ranker splits a longer list.  [default: 256]")
    ] = None,
    table_precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None, Option(help="How a ranker's item tables are stored.  [default: fp32]")
    ] = None,
    defer_build: Annotated[bool, Option("--defer-build", help="Leave TensorRT's build to the GPU host.")] = False,
    no_plugins: Annotated[
        bool, Option("--no-plugins", help="A TensorRT engine in standard operators, with no Triton kernels.")
    ] = False,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Compile a checkpoint into a bundle for one target."""
    from genrec_deploy import api

    summary = api.export_bundle(
        checkpoint,
        target=target,
        output=output,
        device=device,
        precision=precision,
        beam=beam,
        max_batch=max_batch,
        max_candidates=max_candidates,
        table_precision=table_precision,
        defer_build=defer_build,
        no_plugins=no_plugins,
        force=force,
    )
    print_result(summary.to_json(), format_artifact(summary), as_json)
