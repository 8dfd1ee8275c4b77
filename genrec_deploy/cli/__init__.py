"""The command line. Each command parses, calls one function of `genrec_deploy.api`, and prints."""

import gc
import os
import sys
from typing import Annotated

import typer

from genrec_deploy.cli import (
    build,
    catalog,
    distill,
    doctor,
    evaluate,
    export,
    import_,
    init,
    inspect,
    package,
    predict,
    release,
    run,
    serve,
    tokenize,
    tradeoff,
    train,
    verify,
)
from genrec_deploy.core.errors import Error, InputError

app = typer.Typer(
    help="Distill, export and verify generative recommenders. Start with `genrec-deploy run demo`.",
    epilog="Exit codes: 0 done, 1 a bug, 2 bad usage or input, 3 this machine cannot do it, 4 a gate failed.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS = {  # in the order of --help
    "run": run,
    "release": release,
    "import": import_,
    "tokenize": tokenize,
    "train": train,
    "init": init,
    "distill": distill,
    "evaluate": evaluate,
    "tradeoff": tradeoff,
    "export": export,
    "build": build,
    "verify": verify,
    "predict": predict,
    "serve": serve,
    "catalog": catalog,
    "package": package,
    "inspect": inspect,
    "doctor": doctor,
}
for name, module in COMMANDS.items():
    app.command(name)(module.run_command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"genrec-deploy {version('genrec-deploy')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, or in sys.argv, and exit with its exit code."""
    # Transparent huge pages, set before PyTorch first allocates. Page faults on small pages cost a large model a fifth
    # of its training step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.set_threshold(50_000)  # importing PyTorch and tracing a graph allocate millions of long-lived objects
    try:
        app(arguments, prog_name="genrec-deploy")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:  # a file that is missing or forbidden, or a full disk
        paths = [str(path) for path in (error.filename, error.filename2) if path]
        location = f"{' to '.join(paths)}: " if paths else ""
        print(f"error: {location}{error.strerror or error}.", file=sys.stderr)
        sys.exit(InputError.exit_code)
