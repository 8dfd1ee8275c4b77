"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from genrec_deploy.core import devices
from genrec_deploy.core.errors import InputError


def validate_positive(value: float | None) -> float | None:
    """Return `value` if it is unset, or finite and above 0. Otherwise raise BadParameter."""
    if value is not None and not 0 < value < math.inf:
        raise BadParameter("give a number above 0.")
    return value


DATA_HELP = (
    "For retrieval: JSON {user: [item, ...]}, or a CSV, TSV, Parquet or JSON Lines log. "
    "For a ranker: the TOML file that describes the impressions."
)

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A checkpoint or a bundle.")]
OutputPath = Annotated[Path, Option("--output", "-o", help="The directory to write.")]
Force = Annotated[bool, Option("--force", help="Replace an artifact of the same kind at -o.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
Data = Annotated[Path, Option(help=DATA_HELP)]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="The log's user, item, time or history column, by name or position. Repeatable.",
    ),
]
LogAndCatalogColumns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="ROLE=NAME",
        help="The log's user, item or time column, or the catalog's catalog_item or codes column. Repeatable.",
    ),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of the text data files, such as cp1252.  [default: UTF-8]")
]
FirstId = Annotated[int | None, Option(help="For a .npy or .pt catalog: the ID of its first item.")]
TimeFormat = Annotated[str | None, Option(help="The log's dates in strptime's notation, such as '%d/%m/%Y'.")]
SplitAt = Annotated[
    str | None,
    Option(
        metavar="TIME",
        help="Split sequences at a cutoff time, such as 2024-03-01T00:00, or by each user's 'last' items.  "
        "[default: as the model was trained; else last]",
    ),
]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads.  [default: one per core]")]
Beam = Annotated[int | None, Option(help="The beam width; a bundle's is fixed by export.  [default: 50]")]
ExcludeSeen = Annotated[bool, Option("--exclude-seen", help="Exclude the items that are in each history.")]
ModelDevice = Annotated[Literal["cpu", "cuda"] | None, Option(help="Where a checkpoint runs.  [default: cpu]")]
Target = Annotated[str, Option(help="The runtime, such as onnx, aoti or tensorrt. The doctor command lists them all.")]
ExportDevice = Annotated[
    Literal["cpu", "cuda"] | None, Option(help="Where the bundle runs.  [default: cpu; cuda for TensorRT]")
]
Precision = Annotated[devices.Precision, Option(help="int8 is for a CPU, and tf32 for a GPU.")]
TrainingDevice = Annotated[Literal["cpu", "cuda"], Option(help="Where to train.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the weights, dropout and sample order.")]
Epochs = Annotated[int | None, Option(min=1, help="The number of epochs.  [default: the preset's]")]
Minutes = Annotated[float | None, Option(callback=validate_positive, help="A time budget for training.")]
StartFrom = Annotated[Path | None, Option("--from", help="Warm-start from this checkpoint's weights and sizes.")]
SaveSeconds = Annotated[
    float | None,
    Option(min=0, help="Seconds between saves of the resume state.  [default: 30, or more if saving is slow]"),
]
MaxHistory = Annotated[
    int | None,
    Option("--max-history", min=1, help="Maximum history length.  [default: the preset's; 20 for a teacher]"),
]


def parse_columns(columns: list[str] | None) -> dict[str, str]:
    """Return `--column ROLE=NAME` values as a mapping from role to column name. Raise InputError for another form."""
    names_by_role = {}
    for column in columns or []:
        role, _, name = column.partition("=")
        if not (role and name):
            raise InputError("--column takes ROLE=NAME, such as --column user=customer.")
        names_by_role[role] = name
    return names_by_role
