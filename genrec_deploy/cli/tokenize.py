"""The `tokenize` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result
from genrec_deploy.core.text_blocks import Block

if TYPE_CHECKING:
    from genrec_deploy.retrieval.tokenizers.result import TokenizeResult


def run_command(
    file: Annotated[
        Path, Argument(help="Embeddings or text: a .npy or .pt matrix, JSON, or a table such as CSV or Parquet.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", help="The catalog to write, as JSON. The tokenizer goes beside it.")
    ],
    method: Annotated[
        Literal["rq-kmeans", "rq-vae"] | None, Option(help="The quantizer.  [default: rq-kmeans]")
    ] = None,
    digits: Annotated[
        int | None, Option(min=1, max=15, help="Codebook levels, without the collision level.  [default: 3]")
    ] = None,
    codebook_size: Annotated[
        int | None, Option(min=2, max=65_536, help="Codes per level.  [default: 256, or one for every 8 items]")
    ] = None,
    text: Annotated[list[str] | None, Option(metavar="FIELD", help="A field of text to embed. Repeatable.")] = None,
    text_model: Annotated[
        str | None, Option(help="A sentence-transformers name or directory.  [default: all-MiniLM-L6-v2]")
    ] = None,
    ids: Annotated[Path | None, Option(help="For a matrix: its rows' item IDs, one per line.")] = None,
    first_id: Annotated[int | None, Option(help="For a matrix: its first row's item ID.  [default: 0]")] = None,
    start_from: Annotated[
        Path | None, Option("--from", help="An earlier catalog. Its items keep their IDs, and new ones are added.")
    ] = None,
    replace_items: Annotated[
        bool, Option("--replace-items", help="With --from: the file is today's whole catalog, so withdraw the rest.")
    ] = False,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="ROLE=NAME", help="A table's item or embedding column. Repeatable."),
    ] = None,
    encoding: options.Encoding = None,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")] = 0,
    device: Annotated[Literal["cpu", "cuda"], Option(help="Where the text model and RQ-VAE run.")] = "cpu",
    force: Annotated[bool, Option("--force", help="Replace an earlier catalog and its tokenizer.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Assign semantic IDs to items, from their embeddings or their text."""
    from genrec_deploy import api

    result = api.tokenize_items(
        file,
        output=output,
        method=method,
        digits=digits,
        codebook_size=codebook_size,
        text=text or (),
        text_model=text_model,
        ids=ids,
        first_id=first_id,
        start_from=start_from,
        replace_items=replace_items,
        columns=options.parse_columns(columns),
        encoding=encoding,
        seed=seed,
        device=device,
        force=force,
    )
    print_result(result.model_dump(), _format_result(result), as_json)


def _format_result(result: "TokenizeResult") -> Iterator[Block]:
    from genrec_deploy.retrieval.catalog.statistics import tabulate_catalog_statistics

    yield (
        f"{result.path}: {result.new_items:,} new items, by {result.method} with {result.digits} levels "
        f"of {result.codes} codes. The tokenizer is {result.tokenizer}."
    )
    if result.withdrawn_items:
        yield f"{result.withdrawn_items:,} items that the file lacks are withdrawn."
    yield from tabulate_catalog_statistics(result.catalogue)
    if result.colliding_items:
        yield (
            f"{result.colliding_items:,} items collide on the first {result.digits} codes "
            f"(largest group: {result.most_on_one_id:,}); the last code disambiguates them."
        )
    if cosine := result.cosine:
        yield (
            f"Mean cosine similarity: {cosine.same_first_code:.3f} between items with the same first code, "
            f"and {cosine.other:.3f} between others."
        )
