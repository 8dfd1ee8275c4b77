"""The `package` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result


def run_command(
    bundles: Annotated[list[Path], Argument(metavar="BUNDLE...")],
    output: Annotated[Path, Option("--output", "-o", help="The repository. An existing model gets a new version.")],
    name: Annotated[
        list[str] | None, Option(help="A model's name, once for each bundle.  [default: its directory name]")
    ] = None,
    instances: Annotated[int, Option(min=1, max=64, help="Processes for each model.")] = 1,
    threads: options.Threads = None,
    queue_delay: Annotated[int, Option(min=0, max=10**7, help="Microseconds that a request may wait for a batch.")] = 0,
    force: Annotated[bool, Option("--force", help="Overwrite a model's config.pbtxt.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Create or update a Triton Inference Server model repository, with a client."""
    from genrec_deploy import api

    models = api.package_bundles(
        bundles,
        output=output,
        name=name or (),
        instances=instances,
        threads=threads,
        queue_delay=queue_delay,
        force=force,
    )
    lines = [
        f"{model.name}, version {model.version}: {model.bundle}{'' if model.new else ', unchanged'}" for model in models
    ]
    lines.append(f"The repository is {output}. Install its requirements.txt in the server, and call it with client.py.")
    print_result({"path": str(output), "models": [asdict(model) for model in models]}, lines, as_json)
