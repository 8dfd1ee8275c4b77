"""The `import` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import format_artifact, print_result
from genrec_deploy.core.text_blocks import Block

if TYPE_CHECKING:
    from genrec_deploy.pipeline.import_checks import ImportResult


def run_command(
    file: Annotated[
        Path, Argument(help="A PyTorch or safetensors file, or a transformers directory. None of its code is run.")
    ],
    output: options.OutputPath,
    catalog: Annotated[Path | None, Option(help="For a teacher: its items' semantic IDs.")] = None,
    teacher: Annotated[Path | None, Option(help="For a student: its teacher's checkpoint.")] = None,
    preset: Annotated[str | None, Option(help="For a ranker: sort-*, or a TOML file with its sizes.")] = None,
    layout: Annotated[
        str | None,
        Option(help="A T5's layout: genrec, letter, plain, ctlab, grid, rqvae-recommender, or a TOML file."),
    ] = None,
    codebook_size: Annotated[
        list[int] | None,
        Option(min=1, max=65_536, help="Codes per level: once, or once per level.  [default: 256]"),
    ] = None,
    users: Annotated[Path | None, Option(help="The user2id file of a teacher with several user tokens.")] = None,
    prompt: Annotated[str | None, Option(help="A language model's prompt, with {history} where the items go.")] = None,
    prompt_file: Annotated[Path | None, Option(help="A file that holds the prompt, whitespace included.")] = None,
    separator: Annotated[str | None, Option(help="The text between a prompt's items.  [default: ', ']")] = None,
    code_names: Annotated[
        str | None, Option(help="A language model's code tokens.  [default: <{letter}_{code}>]")
    ] = None,
    item_end: Annotated[
        str | None,
        Option(help="The text that a language model writes after an item, if only colliding items have a last code."),
    ] = None,
    encoder: Annotated[Path | None, Option(help="For a Sid-Mlp++ student: its encoder's file.")] = None,
    features: Annotated[
        Path | None, Option(help="For a ranker: a JSON file of its items and features, or a checkpoint that has them.")
    ] = None,
    max_history: options.MaxHistory = None,
    no_check_catalog: Annotated[
        bool, Option("--no-check-catalog", help="Accept a catalog that the teacher was not trained on.")
    ] = False,
    expected: Annotated[Path | None, Option(help="Requests with your code's responses, as JSON Lines.")] = None,
    tolerance: Annotated[
        float | None,
        Option(callback=options.validate_positive, help="The maximum error of an expected score.  [default: 0.001]"),
    ] = None,
    data: Annotated[
        Path | None, Option(help=f"Exits 4 unless the model beats a trivial baseline on it. {options.DATA_HELP}")
    ] = None,
    sample: Annotated[int | None, Option(min=1, help="Maximum requests from --data.  [default: 2000]")] = None,
    columns: options.LogAndCatalogColumns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Convert a teacher, a student or a ranker that other code trained into a checkpoint."""
    from genrec_deploy import api

    result = api.import_checkpoint(
        file,
        output=output,
        catalog=catalog,
        teacher=teacher,
        preset=preset,
        layout=layout,
        codebook_size=codebook_size or (),
        users=users,
        prompt=prompt,
        prompt_file=prompt_file,
        separator=separator,
        code_names=code_names,
        item_end=item_end,
        encoder=encoder,
        features=features,
        max_history=max_history,
        no_check_catalog=no_check_catalog,
        expected=expected,
        tolerance=tolerance,
        data=data,
        sample=sample,
        columns=options.parse_columns(columns),
        time_format=time_format,
        split_at=split_at,
        encoding=encoding,
        force=force,
    )
    print_result(result.to_json(), _format_result(result), as_json)


def _format_result(result: "ImportResult") -> Iterator[Block]:
    """Yield the checkpoint, then the results of --expected and --data."""
    from genrec_deploy.runtime.registry import get_family

    yield from format_artifact(result.artifact)
    if expected := result.expected:
        measurements = []
        if expected.worst_error is not None:
            measurements.append(f"worst error {expected.worst_error:.1e}")
        if expected.overlap is not None:
            measurements.append(f"overlap {expected.overlap:.1%}")
        yield f"It reproduces the expected responses to {expected.requests:,} requests: {', '.join(measurements)}."
    if result.quality:
        yield from get_family(result.artifact.manifest.family).evaluation.tabulate_evaluation(result.quality)
