"""Time and peak memory of reading each input format at two sizes."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks import read_file
from benchmarks.common import Row
from benchmarks.workspace import Workspace
from genrec_deploy.data.io.tables import open_database

SIZE_RATIO = 4  # of the larger file to the smaller one
EVENTS_PER_USER = 20
HISTORY_WINDOW = 10  # as in MiniOneRec
EVENTS_PER_PARTITION = 10_000
EMBEDDING_WIDTH = 64

# In each query, `{count}` is the number of records.
EVENTS_SQL = (
    f"(SELECT i // {EVENTS_PER_USER} AS user, hash(i) % ({{count}} // 100) AS item, 1700000000 + i AS time, "
    f"i // {EVENTS_PER_PARTITION} AS day FROM range({{count}}) t(i))"
)
HISTORY_ROWS_SQL = (
    "SELECT user, list(item) OVER (PARTITION BY user ORDER BY time "
    f"ROWS BETWEEN {HISTORY_WINDOW} PRECEDING AND 1 PRECEDING) AS history, item, time FROM {EVENTS_SQL}"
)
SEQUENCE_LINES_SQL = f"SELECT user || ' ' || string_agg(item, ' ') FROM {EVENTS_SQL} GROUP BY user"
SESSIONS_SQL = (
    f"SELECT user AS session, list(struct_pack(aid := item, ts := time, type := 'clicks')) AS events FROM {EVENTS_SQL} "
    "GROUP BY user"
)
RATINGS_SQL = f"SELECT concat_ws('::', user, item, 4, time) FROM {EVENTS_SQL}"
ATOMIC_CATALOG_SQL = (
    "SELECT i AS \"item_id:token\", concat_ws(' ', hash(i) % 256, hash(i + 1) % 256, hash(i + 2) % 256) "
    'AS "sid:token_seq" FROM range({count}) t(i)'
)
ATOMIC_EMBEDDINGS_SQL = (
    'SELECT i AS "iid:token", string_agg(hash(i, dimension) % 10000 / 10000, \' \') AS "item_emb:float_seq" '
    f"FROM range({{count}}) t(i), range({EMBEDDING_WIDTH}) d(dimension) GROUP BY i"
)
LINES_OPTIONS = "FORMAT csv, HEADER false"
ATOMIC_OPTIONS = "FORMAT csv, DELIMITER '\t'"

# The smallest set of parts that a workbook needs, apart from its sheet.
RELATIONSHIPS_URL = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
RELATIONSHIP_XML = '<Relationships><Relationship Id="r1" Type="{}/{}" Target="{}"/></Relationships>'
WORKBOOK_PARTS = {
    "_rels/.rels": RELATIONSHIP_XML.format(RELATIONSHIPS_URL, "officeDocument", "xl/workbook.xml"),
    "xl/_rels/workbook.xml.rels": RELATIONSHIP_XML.format(RELATIONSHIPS_URL, "worksheet", "worksheets/sheet1.xml"),
    "xl/workbook.xml": (
        f'<workbook xmlns:r="{RELATIONSHIPS_URL}"><sheets><sheet name="log" sheetId="1" r:id="r1"/></sheets></workbook>'
    ),
}


@dataclass(frozen=True)
class InputFormat:
    """A generated input file."""

    label: str
    file_name: str
    kind: str  # a key of `read_file.READERS`
    record_count: int  # the events or the items in the smaller file
    write_file: Callable[[Path, int], None]  # takes the path and the record count


def _write_query(query: str, copy_options: str, path: Path, record_count: int) -> None:
    with open_database() as database:
        database.execute(f"COPY ({query.format(count=record_count)}) TO ? ({copy_options})", [str(path)])


def _write_workbook(path: Path, event_count: int) -> None:
    header = "".join(f'<c t="inlineStr"><is><t>{name}</t></is></c>' for name in ("user", "item", "time"))
    cells_sql = "'<row><c><v>' || concat_ws('</v></c><c><v>', user, item, time) || '</v></c></row>'"
    with open_database() as database:
        query = f"SELECT string_agg({cells_sql}, '') FROM {EVENTS_SQL.format(count=event_count)}"
        rows = database.execute(query).fetchall()[0][0]
    sheet = f"<worksheet><sheetData><row>{header}</row>{rows}</sheetData></worksheet>"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, contents in (WORKBOOK_PARTS | {"xl/worksheets/sheet1.xml": sheet}).items():
            archive.writestr(name, contents)


def _write_tensor_catalog(path: Path, item_count: int) -> None:
    torch.save(torch.randint(256, (item_count, 4), generator=torch.Generator().manual_seed(0)), path)


def _make_query_writer(query: str, copy_options: str) -> Callable[[Path, int], None]:
    return partial(_write_query, query, copy_options)


FORMATS = [
    InputFormat(
        "(history, target) rows", "history.csv", "log", 250_000, _make_query_writer(HISTORY_ROWS_SQL, "HEADER")
    ),
    InputFormat(
        "One sequence a line", "lines.txt", "log", 1_000_000, _make_query_writer(SEQUENCE_LINES_SQL, LINES_OPTIONS)
    ),
    InputFormat("Nested sessions", "sessions.jsonl", "log", 500_000, _make_query_writer(SESSIONS_SQL, "FORMAT json")),
    InputFormat("`::` separators", "ratings.dat", "log", 1_000_000, _make_query_writer(RATINGS_SQL, LINES_OPTIONS)),
    InputFormat(
        "Partitioned Parquet",
        "partitions",
        "log",
        1_000_000,
        _make_query_writer(
            f"SELECT day AS user_id, item, time FROM {EVENTS_SQL}", "FORMAT parquet, PARTITION_BY user_id, OVERWRITE"
        ),
    ),
    InputFormat("`.xlsx`", "log.xlsx", "log", 250_000, _write_workbook),
    InputFormat("`.pt` catalog", "catalog.pt", "catalog", 500_000, _write_tensor_catalog),
    InputFormat(
        "RecBole catalog", "catalog.item", "catalog", 250_000, _make_query_writer(ATOMIC_CATALOG_SQL, ATOMIC_OPTIONS)
    ),
    InputFormat(
        f"RecBole embeddings of width {EMBEDDING_WIDTH}",
        "items.itememb",
        "embeddings",
        25_000,
        _make_query_writer(ATOMIC_EMBEDDINGS_SQL, ATOMIC_OPTIONS),
    ),
]


def measure_input_formats(workspace: Workspace) -> Iterator[Row]:
    """Yield the cost of reading each format at two sizes. Each job fails unless it reads every record."""
    for input_format in FORMATS:
        path = workspace.directory / input_format.file_name
        for record_count in (input_format.record_count, input_format.record_count * SIZE_RATIO):
            input_format.write_file(path, record_count)
            job = workspace.run_python(read_file.__file__, input_format.kind, path, record_count)
            yield {"Format": input_format.label, "Events or items": f"{record_count:,}", **job.format_cost()}
