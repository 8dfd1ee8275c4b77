"""Reading users' item sequences from a log: file formats, timestamps, cutoff times and errors."""

import gzip
import json
from datetime import UTC, datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genrec_deploy.core.errors import InputError
from tests.data.log_readers import LONG_ID, read_histories, read_lengths_at_cutoff

SECONDS_PER_DAY = 86_400
START_TIME = 1_703_900_000  # the end of 2023, so that sorting formatted dates as text gives the wrong order
# Each is (user, item, days after START_TIME).
EVENTS = [("u1", "007", 3), ("u2", LONG_ID, 1), ("u1", "7", 0), ("u1", "z", 3), ("u1", "a", 3), ("u2", "7", 15)]
EXPECTED_HISTORIES = {"u1": ["7", "007", "z", "a"], "u2": [LONG_ID, "7"]}  # equal times keep the file's order


def build_csv(header="user,item,time", separator=",", format_time=str, line_ending="\n"):
    """Return `EVENTS` as CSV text. `format_time` converts epoch seconds to the text of a cell."""
    rows = [separator.join([user, item, format_time(START_TIME + day * SECONDS_PER_DAY)]) for user, item, day in EVENTS]
    return line_ending.join([header.replace(",", separator), *rows, ""])


def build_csv_with_dates(date_format):
    return build_csv(format_time=lambda seconds: f'"{datetime.fromtimestamp(seconds, UTC):{date_format}}"')


CSV_VARIANTS = {
    "default": build_csv(),
    "semicolons": build_csv(separator=";"),
    "tabs": build_csv(separator="\t"),
    "bom_and_crlf": "\ufeff" + build_csv(line_ending="\r\n"),
    "column_aliases": build_csv("User ID,ITEM_ID,Timestamp"),
    "recbole": build_csv("user_id:token,item_id:token,timestamp:float", "\t", lambda seconds: f"{seconds}.0"),
    "title_line": "Clicks, by user\n\n" + build_csv(),
    "empty_rows": build_csv().replace("\nu2", "\n\n,,\nu2") + "\n\n",
    "whitespace_line": build_csv().replace("\nu2", "\n  \t\nu2"),
    "mixed_line_endings": "Clicks\r\n" + build_csv().replace("\nu2", "\r\nu2"),
    "spaces_after_commas": build_csv(separator=", "),
    "milliseconds": build_csv(format_time=lambda seconds: f"{seconds}000"),
    "mixed_units": build_csv(format_time=lambda seconds: f"{seconds}000" if seconds == START_TIME else str(seconds)),
    "compact_date": build_csv_with_dates("%Y%m%d%H%M"),
    "iso": build_csv_with_dates("%Y-%m-%dT%H:%M:%SZ"),
    "year_first": build_csv_with_dates("%Y/%m/%d"),
    "day_first": build_csv_with_dates("%d/%m/%Y %H:%M"),
    "dotted_date": build_csv_with_dates("%d.%m.%y"),
    "month_first": build_csv_with_dates("%m/%d/%Y %I:%M %p"),
    "month_name": build_csv_with_dates("%b %d, %Y"),
}


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "log.csv"


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_histories(csv_path, variant):
    csv_path.write_bytes(CSV_VARIANTS[variant].encode())
    assert read_histories(csv_path) == EXPECTED_HISTORIES


@settings(max_examples=30)
@given(
    has_title=st.booleans(),
    line_endings=st.lists(st.sampled_from(["\n", "\r\n", "\r", "\n \n", "\r\n\r\n"]), min_size=8, max_size=8),
)
def test_mixed_line_endings_lose_no_rows(tmp_path_factory, has_title, line_endings):
    lines = build_csv().splitlines()
    if has_title:
        lines.insert(0, "Clicks")
    path = tmp_path_factory.mktemp("line-endings") / "log.csv"
    path.write_text("".join(line + ending for line, ending in zip(lines, line_endings, strict=False)), newline="")
    assert read_histories(path) == EXPECTED_HISTORIES


def test_json_gzip_and_parquet_give_the_same_histories(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(EXPECTED_HISTORIES).replace('"7"', "7"))
    (tmp_path / "log.csv.gz").write_bytes(gzip.compress(build_csv().encode()))

    records = [
        {"user": user, "item": int(item) if item in ("7", LONG_ID) else item, "time": day} for user, item, day in EVENTS
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))

    (tmp_path / "parts").mkdir()
    for name in ("log.parquet", "parts/0.parquet"):
        rows = duckdb.read_csv(str(tmp_path / "log.csv.gz"), all_varchar=True)
        rows.project('"user", item, to_timestamp("time"::BIGINT) AS ts').write_parquet(str(tmp_path / name))

    for name in ("log.json", "log.csv.gz", "log.jsonl", "log.parquet", "parts"):
        assert read_histories(tmp_path / name) == EXPECTED_HISTORIES, name


def test_parquet_directory_merges_schemas_and_skips_metadata(tmp_path):
    """One data file has no suffix, and the two differ in the order of their columns and the type of their IDs."""
    (tmp_path / "_temporary").mkdir()
    (tmp_path / "_SUCCESS").touch()
    rows_by_filename = {
        "a.parquet": "'u' AS user, 7 AS item, 1 AS time",
        "b_000000": "2 AS time, '007' AS item, 'u' AS user",
        "_temporary/a.parquet": "'u' AS user, 8 AS item, 3 AS time",
    }
    for filename, row in rows_by_filename.items():
        duckdb.sql(f"SELECT {row}").write_parquet(str(tmp_path / filename))
    assert read_histories(tmp_path) == {"u": ["7", "007"]}


@pytest.mark.parametrize("variant", ["default", "milliseconds", "compact_date", "iso", "day_first"])
@pytest.mark.parametrize(
    "cutoff_time", ["2024-01-02T01:34", "2024-01-02 03:34+02:00", "20240103", str(START_TIME + 3 * SECONDS_PER_DAY)]
)
def test_cutoff_counts_events_at_or_before_it(csv_path, variant, cutoff_time):
    csv_path.write_text(CSV_VARIANTS[variant])
    assert read_lengths_at_cutoff(csv_path, cutoff_time) == [4, 1]


def test_cutoff_must_match_the_time_type_of_the_log(tmp_path):
    ordinal_csv = build_csv(format_time=lambda seconds: str((seconds - START_TIME) // SECONDS_PER_DAY))
    (tmp_path / "ordinal.csv").write_text(ordinal_csv)
    (tmp_path / "log.csv").write_text(build_csv())
    (tmp_path / "log.json").write_text(json.dumps(EXPECTED_HISTORIES))
    assert read_lengths_at_cutoff(tmp_path / "ordinal.csv", "2") == [1, 1]
    for filename, cutoff_time, message in (
        ("ordinal.csv", "2024-01-02", "is not a plausible time"),
        ("log.csv", "2024", "--split-at 2024 is not"),
        ("log.csv", "03/04/2024", "is not a valid time"),
        ("log.json", "2024-01-02", "has no times"),
    ):
        with pytest.raises(InputError, match=message):
            read_histories(tmp_path / filename, split_at=cutoff_time)


@pytest.mark.parametrize(
    "sorted_times",
    [
        pytest.param(
            [0, 950_000_000, 1_262_304_000_000, 1_577_836_800, 1_600_000_000 * 10**9, 1_600_000_000 * 10**9 + 1],
            id="mixed_epoch_units",
        ),
        pytest.param([1.2, 1.4, 2], id="fractions"),
        pytest.param([202_402_011_259, 202_402_011_260, 202_402_011_300], id="counter_that_resembles_dates"),
        pytest.param([3, 19_991_231, 20_000_000, 10**11 - 1, 10**11], id="ordinals_across_unit_boundaries"),
    ],
)
def test_numeric_times_sort_as_epoch_times_or_as_ordinals(csv_path, sorted_times):
    rows = [f"u,{item},{time}\n" for item, time in enumerate(sorted_times)]
    csv_path.write_text("user,item,time\n" + "".join(reversed(rows)))
    assert read_histories(csv_path) == {"u": [str(item) for item in range(len(sorted_times))]}


def test_ten_digit_date_and_hour_requires_time_format_for_a_cutoff(csv_path):
    """A number such as 2024010300 is also a plausible number of seconds since the epoch."""
    csv_path.write_text(build_csv_with_dates("%Y%m%d%H"))
    assert read_histories(csv_path) == EXPECTED_HISTORIES
    for cutoff_time in ("2024-01-03", "2024010300"):
        with pytest.raises(InputError, match="could be a date and an hour"):
            read_histories(csv_path, split_at=cutoff_time)
    assert read_lengths_at_cutoff(csv_path, "2024-01-03", time_format="%Y%m%d%H") == [4, 1]


def test_nanosecond_timestamps_keep_their_order(csv_path):
    csv_path.write_text("user,item,time\nu,b,1700000000000000002\nu,a,1700000000000000001\n")
    assert read_histories(csv_path) == {"u": ["a", "b"]}


def test_ambiguous_date_requires_time_format(csv_path):
    csv_path.write_text("user,item,time\nu,a,03/04/2024\nu,b,04/03/2024\n")
    with pytest.raises(InputError, match="row 1: '03/04/2024' in column 'time' could have the day or the month first"):
        read_histories(csv_path)
    assert read_histories(csv_path, time_format="%d/%m/%Y") == {"u": ["b", "a"]}
    assert read_histories(csv_path, time_format="%m/%d/%Y") == {"u": ["a", "b"]}
    with pytest.raises(InputError, match="--time-format '%Q' is not a strptime format"):
        read_histories(csv_path, time_format="%Q")


def test_json_lines_record_may_have_hundreds_of_keys(tmp_path):
    path = tmp_path / "log.jsonl"
    extra_fields = {f"dim_{index}": 0.5 for index in range(400)}
    path.write_text(json.dumps({"user": "u", "item": "7", "time": 1} | extra_fields))
    assert read_histories(path) == {"u": ["7"]}


def test_json_lines_keys_may_first_appear_late_in_the_file(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("{}\n" * 30_000 + json.dumps({"user": "u", "item": "7", "time": 1}))
    assert read_histories(path) == {"u": ["7"]}


@pytest.mark.parametrize("text", ["", "[1, 2]"])
def test_json_lines_without_objects_is_rejected(tmp_path, text):
    path = tmp_path / "log.jsonl"
    path.write_text(text)
    with pytest.raises(InputError, match=r"no records|cannot be read"):
        read_histories(path)


def test_nan_id_is_rejected_as_empty(tmp_path):
    path = tmp_path / "log.parquet"
    duckdb.sql("SELECT 'u' AS user, 'nan'::DOUBLE AS item, 1 AS time").write_parquet(str(path))
    with pytest.raises(InputError, match="is empty"):
        read_histories(path)


def test_long_csv_line_is_read(csv_path):
    csv_path.write_text(f"user,item,time,review\nu,7,1,{'x' * 200_000}\n")
    assert read_histories(csv_path) == {"u": ["7"]}


def test_file_and_column_names_are_not_interpreted_as_glob_or_sql(tmp_path):
    text = build_csv('who"; DROP,what,when')
    path = tmp_path / "it's [a]*.csv"
    path.write_text(text)
    (tmp_path / "it's a glob match.csv").write_text(text)
    columns = {"user": 'who"; DROP', "item": "what", "time": "when"}
    assert read_histories(path, columns=columns) == EXPECTED_HISTORIES


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("log.csv", b"", "is empty"),
        ("log.csv", b"user,item,time\n", "has no rows"),
        ("log.csv", b"user,thing,time\nu,a,1\n", "no column for the item"),
        ("log.csv", b"user,item,Item ,time\nu,a,b,1\n", "several columns that could be the item"),
        ("log.csv", b"user,item,time\nu,a,1\nu,,2\n", "row 2: the value in column 'item' is empty"),
        ("log.csv", b"user,item,time\nu,a,1\nu,b,soon\nu,c,3\n", "row 2: 'soon' in column 'time' is not a time"),
        ("log.csv", b"user,item,time\nu,a,1\nu,b,2,3\n", "line 3: it has 4 cells, and the header has 3"),
        ("log.csv", b"user,item,time\nu,a,1\nu,b\n", "line 3: it has 2 cells"),
        ("log.csv", b'user,item,time\nu,"a,1\nu,b,2\n', "line 2: unexpected end of data"),
        ("log.csv", b"user,item,time\nu,1.23457E+18,1\n", "is an ID that was rounded"),
        ("log.csv", "user,item,time\nu,é,1\n".encode("utf-16"), "not UTF-8"),
        ("log.csv.gz", gzip.compress(b"user,item,time\nu,a,1\n", mtime=0)[:20], "not a complete gzip file"),
        ("log.parquet", b"PAR1", "cannot be read"),
        ("log.jsonl", b'{"user": 1, "item": 2, "time": 3}\n{"user"\n', "line 2, column 8: not JSON"),
        ("log.json", b'{"u": [1.5]}', "user 'u': 1.5 is not an ID"),
        ("log.json", b'{"u": "abc"}', "not a list of items"),
        ("log.json", b'{"u": 1}\n{"u": 2}\n', "Name it .jsonl"),
    ],
)
def test_malformed_log_error_names_the_file_and_the_cause(tmp_path, filename, content, message):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(InputError) as error_info:
        read_histories(tmp_path / filename)
    assert message in str(error_info.value)
    assert filename in str(error_info.value)
