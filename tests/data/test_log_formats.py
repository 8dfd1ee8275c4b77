"""Logs with lists, nested events, no header, partitions, workbooks and other encodings, and their ID columns."""

import gzip
import json
import re
import zipfile

import duckdb
import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.io.documents import read_text
from genrec_deploy.data.io.tables import open_table
from genrec_deploy.data.source import DataSource
from tests.data.log_readers import LONG_ID, read_histories, read_lengths_at_cutoff

EXPECTED = {"1": ["5", "007", "6"], "2": ["8", "5"]}
EVENTS = [("1", "6", 3), ("1", "5", 1), ("2", "8", 1), ("1", "007", 2), ("2", "5", 2)]
POSITIONS = {"user": "1", "item": "2", "time": "3"}


def format_events(template):
    return "".join(template.format(user=user, item=item, time=time) + "\n" for user, item, time in EVENTS)


def format_json_lines(*records):
    return "\n".join(map(json.dumps, records))


def write_file(directory, filename, content):
    """Write bytes or text. For a Parquet file, `content` is a query."""
    path = directory / filename
    if path.suffix == ".parquet":
        duckdb.sql(content).write_parquet(str(path))
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


LOGS = {
    "amazon_test.csv": "user_id,parent_asin,rating,timestamp,history\n1,6,5.0,3,5 007\n2,5,4.0,2,8\n",
    "amazon_train.csv": "user_id,parent_asin,timestamp,history\n1,6,2,5 007\n1,5,1,\n1,007,2,5\n2,8,1,\n2,5,2,8\n",
    "sliding_window.csv": "user_id,history_item_title,history_item_id,item_id\n1,x,[5],007\n2,x,[8],5\n1,x,['007'],6\n",
    "newest_first.inter": "user_id:token\titem_id_list:token_seq\titem_id:token\n1\t007\t6\n1\t5\t007\n2\t8\t5\n",
    "no_user.jsonl": format_json_lines({"history": [5, "007"], "target": 6}, {"history": [8], "target": 5}),
    "history.parquet": "FROM (VALUES (1, ['5', '007'], 6), (2, ['8'], 5)) t(uid, history, item)",
    "sequence.csv": 'user,sequence\n1,"5,007,6"\n2,[8 5]\n',
    "baskets.csv": "user,items,time\n1,6,2\n1,5|007,1\n2,8|5,1\n",
    "times.parquet": "FROM (VALUES (1, ['6', '007', '5'], [10, 9, 8]), (2, ['8', '5'], [1, 1])) t(uid, item, ts)",
    "lines.txt": "1 5 007 6\r\n\r\n2\t8,5\r\n",
    "pairs.txt": "1 5\n2 8\n1 007\n1 6\n2 5\n",
    "spaces.txt": "user item time\n" + format_events("{user} {item} {time}"),
    "ratings.dat": format_events("{user}::{item}::4::{time}"),
    "mixed_line_endings.dat": "\n" + format_events("{user}::{item}::4::{time}").replace("\n", "\r\n", 1),
    "header.dat": "time::user::item\n" + format_events("{time}::{user}::{item}"),
    "spark_lists.csv": 'user,item\n1,"[5, 007, 6]"\n2,"[8, 5]"\n',
    "grouped_times.csv": "user,item,time\n" + format_events('{user},{item},"1,706,318,36{time}"'),
    "spaced_times.csv": "user;item;time\n" + format_events("{user};{item};1\xa0706\xa0318\xa036{time}"),
    "counter.csv": "user,item,time,sequence\n" + format_events("{user},{item},{time},9"),
    "float_users.csv": "user;item;time\n" + format_events("{user}.0;{item};45000,{time}"),
    "sessions.jsonl": format_json_lines(
        {"session": 1, "time": 0, "events": [{"aid": 6, "ts": 3}, {"aid": 5, "ts": 1}, {"aid": "007", "ts": 1}]},
        {"session": 3, "device": "phone", "events": []},
        {"session": 2, "time": 0, "events": [{"aid": 8, "ts": 1}, {"aid": 5, "ts": 2}]},
    ),
    "sessions.parquet": (
        "SELECT uid, list({aid: item, ts: ts}) AS events "
        f"FROM (VALUES {str(EVENTS)[1:-1]}) t(uid, item, ts) GROUP BY 1"
    ),
}


@pytest.mark.parametrize("filename", LOGS)
def test_log_formats_give_the_same_histories(tmp_path, filename):
    assert read_histories(write_file(tmp_path, filename, LOGS[filename])) == EXPECTED


@pytest.mark.parametrize("separator", [",", "\t", " ", "::"])
@pytest.mark.parametrize("header", ["", "user,item,time\n", "who,what,when\n"])
def test_columns_are_selected_by_position(tmp_path, separator, header):
    text = (header + format_events("{user},{item},{time}")).replace(",", separator)
    assert read_histories(write_file(tmp_path, "log.txt", text), columns=POSITIONS) == EXPECTED


def test_numbered_header_is_matched_by_name(tmp_path):
    path = write_file(tmp_path, "log.csv", "0,1,2\n" + format_events("{user},{item},{time}"))
    assert read_histories(path, columns={"user": "0", "item": "1", "time": "2"}) == EXPECTED
    with pytest.raises(InputError, match=r"has no column 4\. Positions are 1 to 3"):
        read_histories(path, columns=POSITIONS | {"time": "4"})


def test_positions_are_advised_only_if_the_header_could_be_data(tmp_path):
    with pytest.raises(InputError, match=r"or pass --column time=NAME\.$"):
        read_histories(write_file(tmp_path, "log.csv", "user,item\n1,5\n"))


@pytest.mark.parametrize("title", ["Exported in 2024\n", "Clicks\n"])
def test_title_above_a_table_with_no_header_is_named_as_the_cause(tmp_path, title):
    path = write_file(tmp_path, "log.csv", title + format_events("{user},{item},{time}"))
    with pytest.raises(InputError, match="Most rows have 3, so remove any lines above the table"):
        read_histories(path, columns=POSITIONS)


def test_history_rows_can_be_read_separately_or_as_events(tmp_path):
    path = write_file(tmp_path, "log.csv", "user,item,time,history\nu,b,1,a\nu,d,2,c\n")
    with pytest.raises(InputError, match="do not continue each other"):
        read_histories(path)
    with pytest.raises(InputError, match=r"cannot be split at 1\. Pass --column history=none"):
        read_histories(path, split_at="1")
    assert read_histories(path, columns={"user": "none"}) == {"1": ["a", "b"], "2": ["c", "d"]}
    assert read_histories(path, columns={"history": "none"}) == {"u": ["b", "d"]}


def test_item_column_selects_its_own_history(tmp_path):
    path = write_file(tmp_path, "log.csv", "user,history_item_id,item_id,history_asin,asin\nu,[1],2,['a'],b\n")
    assert read_histories(path, columns={"item": "asin"}) == {"u": ["a", "b"]}


@pytest.mark.parametrize("ids", [["a b", "c,d"], ["1.0", "1.10"], ["Total", "null", "[deleted]"], ["1e5", "12E+15"]])
def test_unusual_text_ids_are_unchanged(tmp_path, ids):
    events_path = write_file(tmp_path, "events.parquet", f"SELECT 'u' AS uid, unnest({ids}) AS item, 1 AS ts")
    lists_path = write_file(tmp_path, "lists.parquet", f"SELECT 'u' AS uid, {ids[:2]} AS items")
    assert read_histories(events_path) == {"u": ids}
    assert read_histories(lists_path) == {"u": ids[:2]}


@pytest.mark.parametrize("ids", [["7|12", "8|3"], ["(7, 12)", "(8, 3)"], ["-", "inf", "a"], ["1.250", "999"]])
def test_composite_keys_and_dotted_ids_are_unchanged(tmp_path, ids):
    text = "user\titem\ttime\n" + "".join(f"u\t{item}\t1\n" for item in ids)
    assert read_histories(write_file(tmp_path, "log.tsv", text)) == {"u": ids}


@pytest.mark.parametrize(
    ("filename", "content", "warning"),
    [
        ("log.csv", "user,item,time\n1,5,1\nguest,6,2\n", "column 'user' has numbers, and also 'guest'"),
        ("log.csv", "user,item,time\n1,5,1\n1,\uff16,2\n", "column 'item' has numbers, and also '\uff16'"),
        ("log.csv", "user,item,time\n1,1.250,1\n1,2.001,2\n", "the dots in column 'item' are read as part"),
        ("log.txt", "Exported 2024\n1 5 6\n", "has numbers, and also 'Exported'"),
    ],
)
def test_suspect_id_is_read_with_a_warning(tmp_path, capsys, filename, content, warning):
    read_histories(write_file(tmp_path, filename, content))
    assert warning in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("content", ["user,item,time\n1,a,1\n2.0,b,2\n", "user,item,time\n1,5,1\n-1,[PAD],2\n"])
def test_ordinary_ids_give_no_warning(tmp_path, capsys, content):
    assert len(read_histories(write_file(tmp_path, "log.csv", content))) == 2
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["", ".5", "000", "000000", "000000000"])
def test_cutoff_applies_to_epoch_times_in_each_unit(tmp_path, suffix):
    rows = [f"u,{item},170406720{second}{suffix}\n" for item, second in (("c", 4), ("a", 0), ("b", 1))]
    path = write_file(tmp_path, "log.csv", "user,item,time\n" + "".join(rows))
    assert read_lengths_at_cutoff(path, "2024-01-01T00:00:02") == [2]


def test_partition_supplies_a_missing_column_and_replaces_none(tmp_path):
    for user in ("007", "a%2Fb"):
        directory = tmp_path / f"user_id={user}" / "time=0"
        directory.mkdir(parents=True)
        write_file(directory, "0.parquet", "FROM (VALUES ('b', 2), ('a', 1)) t(item, time)")
    assert read_histories(tmp_path) == {"007": ["a", "b"], "a/b": ["a", "b"]}


def test_serial_dates_are_split_at_a_date(tmp_path):
    path = write_file(tmp_path, "log.csv", "user,item,time\nu,a,45292\nu,b,45292.5\nu,c,45292.51\n")
    assert read_lengths_at_cutoff(path, "2024-01-01T12:00") == [2]
    assert read_lengths_at_cutoff(path, "45292") == [1]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("log.csv.gz", "user,item,time\nu,é,1\n"),
        ("log.jsonl", '{"user": "u", "item": "é", "time": 1}'),
        ("log.json", '{"u": ["é"]}'),
        ("log.txt", "u é"),
    ],
)
def test_named_encoding_is_decoded(tmp_path, encoding, filename, text):
    content = text.encode(encoding)
    path = write_file(tmp_path, filename, gzip.compress(content) if filename.endswith(".gz") else content)
    assert read_histories(path, encoding=encoding) == {"u": ["é"]}


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding_is_rejected(tmp_path, encoding):
    path = write_file(tmp_path, "log.csv", "é".encode("cp1252"))
    assert read_text(path, encoding="cp1252") == "é"
    with pytest.raises(InputError, match="is not a text encoding"):
        read_histories(path, encoding=encoding)


def test_recbole_item_file_has_literal_quotes(tmp_path):
    text = 'item_id:token\ttitle:token_seq\n1\t"Heroes" Live\n2\t"7 Inch\n'
    with open_table(DataSource(write_file(tmp_path, "music.item", text)), {"item": ["itemid"]}) as table:
        query = f"SELECT {table.resolve_id_column('item')}, c1 FROM rows"
        assert table.db.execute(query).fetchall() == [("1", '"Heroes" Live'), ("2", '"7 Inch')]


def write_workbook(path, *sheets):
    """Write each sheet's rows as .xlsx. A string is a text cell, an integer is a number, and a float is a date."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c s="{int(isinstance(value, float))}"><v>{value}</v></c>'

    def format_relationships(kind, targets):
        kind_url = f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}"
        entries = [f'<Relationship Id="r{i}" Type="{kind_url}" Target="{target}"/>' for i, target in enumerate(targets)]
        return f"<Relationships>{''.join(entries)}</Relationships>"

    sheet_paths = [f"worksheets/sheet{i}.xml" for i in range(len(sheets))]
    sheet_list = "".join(f'<sheet name="S{i}" sheetId="{i + 1}" r:id="r{i}"/>' for i in range(len(sheets)))
    namespace = 'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"'
    styles = '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", format_relationships("officeDocument", ["xl/workbook.xml"]))
        archive.writestr("xl/workbook.xml", f"<workbook {namespace}><sheets>{sheet_list}</sheets></workbook>")
        archive.writestr("xl/_rels/workbook.xml.rels", format_relationships("worksheet", sheet_paths))
        archive.writestr("xl/styles.xml", styles)
        for sheet_path, rows in zip(sheet_paths, sheets, strict=True):
            cells = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            archive.writestr(f"xl/{sheet_path}", f"<worksheet><sheetData>{cells}</sheetData></worksheet>")
    return path


def test_workbook_keeps_text_ids_and_dates(tmp_path):
    rows = [["Clicks"], ["user", "item", "time"], [1, LONG_ID, 45293.0], [1, "007", 45292.5], [1, 5, 45292.25]]
    path = write_workbook(tmp_path / "log.xlsx", [["Notes"]], [], [*rows, [1, "x", 45294.0]])
    assert read_histories(path) == {"1": ["5", "007", LONG_ID, "x"]}
    assert read_lengths_at_cutoff(path, "2024-01-01T12:00") == [2]


def test_workbook_with_a_rounded_id_or_two_tables_is_rejected(tmp_path):
    rows = [["user", "item", "time"], [1, int(LONG_ID), 1]]
    with pytest.raises(InputError, match="in column 'item' is an ID that was rounded"):
        read_histories(write_workbook(tmp_path / "log.xlsx", rows))
    with pytest.raises(InputError, match="several sheets that could be the table: 'S0', 'S1'"):
        read_histories(write_workbook(tmp_path / "log.xlsx", rows, rows))


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("log.parquet", "SELECT 1 AS uid, 16777217::FLOAT AS item, 1 AS ts", "column 'item' is an ID that was rounded"),
        ("log.parquet", f"SELECT 1 AS uid, {LONG_ID}::DOUBLE AS item, 1 AS ts", "is an ID that was rounded"),
        ("log.parquet", "SELECT 1 AS uid, 1.5::DOUBLE AS item, 1 AS ts", "is a fraction"),
        ("log.parquet", "SELECT [1] AS uid, 1 AS item, 1 AS ts", "column 'uid' holds lists"),
        ("log.parquet", "SELECT 1 AS uid, [1, NULL] AS items", "column 'items' has a list with an empty value"),
        ("log.parquet", "SELECT 1 AS uid, [1, 2] AS item, [1] AS ts", "one number for each item"),
        ("log.csv", "user,item,time\nu,9007199254740993.0,1\n", "is an ID that was rounded"),
        ("log.csv", "user;item;time\nu;1,23457E+18;1\n", "is an ID that was rounded"),
        ("log.csv", 'user,item,time\nu,5,1\nu,"1,234",2\n', "is an ID with a thousands separator"),
        ("log.csv", "user,item,time\nu,5,1\nu,NULL,2\n", "'NULL' in column 'item' is a missing value"),
        ("log.csv", "user,item,time\nu,a,1\nTotal,2,3\n", "row 2: 'Total' in column 'user' seems to label a row"),
        ("log.csv", "user;item;time\nu;a;999\nu;b;1.250\n", "'1.250' in column 'time' is ambiguous"),
        ("log.csv", "user,history,item\nu,1.0 2.0,3\n", "column 'history' has a list with '1.0'"),
        ("log.csv", "user,history,item\nu,[1 ... 9],3\n", "has a list with '...'"),
        ("log.csv", "user,history,label\nu,a b,c\n", "no column for the item that follows it"),
        ("log.csv", "user,thing,time,target\nu,a,1,0\n", "'target' could be a label"),
        ("log.csv", "user,sequence\nu,a b\nu,a b c\n", "the user 'u' has several sequences"),
        ("log.csv", "1,5,1\n1,6,2\n", "If the file has no header, pass each column's position"),
        ("log.txt", "1 5 4\n1 6 3\n", "several lines that start with '1'"),
        ("log.txt", "1 5 1700000000\n2 6 1700000001\n", "If the file has no header"),
        ("log.dat", "1::5::4::1\n1::6::4\n", "line 2: it has 3 cells, and the first row has 4"),
        ("log.jsonl", '{"user": "é", "item": 1, "time": 1}'.encode("cp1252"), "--encoding"),
        ("log.csv", "user,item,time\n".encode("utf-16-le"), "--encoding"),
        ("log.csv", gzip.compress(b"user", mtime=0), "Add .gz to its name"),
        (
            "log.csv",
            "user;item;time\nu;5;1\nu;1.000;2\n",
            "'1.000' in column 'item' is an ID with a thousands separator",
        ),
        ("log.csv", "user,item,time\nu,2\xa0001,1\n", "is an ID with a thousands separator"),
        ("log.csv", "user,item,time\nu,a,1\nu,#REF!,2\n", "'#REF!' in column 'item' is a spreadsheet's error value"),
        ("log.csv", 'user,item,time\nu,="007",1\n', "is a spreadsheet's formula"),
        ("log.csv", "user,item,time\nu,5,1\nu,inf,2\n", "'inf' in column 'item' is a missing value"),
        ("log.csv", "user,sequence\n-,\n1,5 6\n", "'-' in column 'user' is a missing value"),
        ("log.csv", "user,item,time\nu,5,1\nv,6|7,2\n", "'6|7' in column 'item' is a list, not an ID. If the column"),
        ("log.csv", "user,item,time\nu,a,1.70632E+12\n", "is a time that was rounded"),
        ("log.csv", "user,item,time\nu,a,1\nu,b,?\n", "which are numbers. Write it as a number."),
        ("log.csv", "user,item,time\nu,a,\nu,b,\n", "column 'time' is empty in every row"),
        ("log.csv", "user,item,time\n1,u,5,1\n2,u,6,2\n", "Most rows have 4, so give the header one name for each"),
        ("log.csv", "1,5,6\n2,7,8,9\n", "separate them with spaces in a .txt file"),
        ("log.csv", "user,history,item\nu,N/A,5\nv,5,6\n", "has a list with 'N/A'"),
        ("log.csv", 'user,history,item\nu,"tensor([4, 3])",5\n', "has a list with 'tensor([4'"),
        ("log.parquet", "SELECT 1 AS uid, [1.5::FLOAT, 3] AS items", "has a list with '3.0'"),
        ("log.txt", "# user items\n1 5 6\n2 7 8\n", "line 1 is a comment"),
        ("log.txt", "1 5 6\nTotal 2\n", "has a line that starts with 'Total'"),
        ("log.txt", "1 5 4.0\n2 7 3.5\n", "If the file has no header"),
        ("log.jsonl", '// export\n{"user": 1, "item": 2, "time": 3}\n', "line 1, column 1: not JSON"),
        ("log.jsonl", '[\n{"user": 1, "item": 2, "time": 3}\n]\n', "line 1 starts a JSON array"),
        ("log.jsonl", '{"user": 1}\r{"user": 2}\r', "line 1 ends with CR alone"),
        ("log.json", '{"u": ["é"]}'.encode("cp1252"), "--encoding"),
        ("log.json", "", "is empty"),
        ("log.xlsx", "", "is empty"),
        ("log.pkl", b"\x80\x04\x95", "is a pickle"),
        ("log.xlsx", "user,item,time\n", "cannot be read as a workbook"),
    ],
)
def test_error_names_the_cause(tmp_path, filename, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_histories(write_file(tmp_path, filename, content))
