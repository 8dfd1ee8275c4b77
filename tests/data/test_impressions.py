"""Reading an impression log and its side tables, and grouping its rows into requests."""

import re

import numpy as np
import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.data.encoded_log import EncodedLog
from genrec_deploy.ranking.data.feature_fitting import fit_tables
from genrec_deploy.ranking.data.splits import select_split
from genrec_deploy.ranking.presets import InputConfig

START_TIME = 1_700_000_000  # 2023-11-14 22:13:20 UTC
TIMESTAMP_PATTERN = re.compile(r"17\d{8}")
SPEC = """
train = "train.csv"
test = "test.csv"
user = "user"
item = "item"
time = "time"
labels = ["click", "buy"]
label_time = { buy = "bought" }
features = ["tab"]
numeric = ["price"]
users = { file = "users.csv", features = ["age"] }
items = { file = "items.csv", key = "sku", features = ["price"] }
"""
TABLES = {
    "train.csv": f"""user,item,time,page,tab,click,buy,bought,leak
ann,007,{START_TIME + 60},p2,1,1,1,{START_TIME + 240},x
bob,7,{START_TIME},p1,2,0,0,,x
ann,7,{START_TIME},p1,1,0,0,,x
ann,8,{START_TIME + 60},p2,,0,0,,x
bob,8,{START_TIME + 120},p3,1,1,0,,x
""",
    "test.csv": f"""user,item,time,page,tab,click,buy,bought
ann,9,{START_TIME + 300},p4,2,0,0,
ann,7,{START_TIME + 240},p4,1,1,0,
""",
    "users.csv": "user,age\nann,30-39\ncat,20-29\n",
    "items.csv": "sku,price\n7,1.5\n007,NA\n8,3\nunlogged,4\n",
}
FILES = {"spec.toml": SPEC} | TABLES
EXPECTED_TEST_REQUESTS = [
    {
        "history": {
            "item": ["7", "007", "8"],
            "tab": ["1", "1", None],
            "click": [0, 1, 0],
            "buy": [0, 0, 0],  # the purchase of 007 has this request's timestamp, so it is not yet visible
            "time": [START_TIME, START_TIME + 60, START_TIME + 60],
        },
        "profile": {"age": "30-39"},
        "time": START_TIME + 240,
        "candidates": {"item": ["7"], "tab": ["1"]},
    },
    {
        "history": {
            "item": ["7", "007", "8", "7"],
            "tab": ["1", "1", None, "1"],
            "click": [0, 1, 0, 1],
            "buy": [0, 1, 0, 0],
            "time": [START_TIME, START_TIME + 60, START_TIME + 60, START_TIME + 240],
        },
        "profile": {"age": "30-39"},
        "time": START_TIME + 300,
        "candidates": {"item": ["9"], "tab": ["2"]},
    },
]


def load_log(directory, overrides=None):
    """Write `FILES` to `directory`, with `overrides` in place of the files that it names. Return the encoded log."""
    for name, text in (FILES | (overrides or {})).items():
        (directory / name).write_text(text, newline="")
    spec = read_impression_spec(DataSource(directory / "spec.toml"))
    log = read_impressions(spec, with_test=True)
    feature_tables = fit_tables(log, InputConfig())[0]
    return EncodedLog(log, feature_tables, max_history=9)


def list_requests(encoded_log, split):
    return list(select_split(encoded_log, split).requests)


def list_item_ids(log):
    return log.item_ids.get_ids(np.arange(len(log.item_ids)))


def test_request_history_contains_only_earlier_events(tmp_path):
    encoded_log = load_log(tmp_path)
    assert list_requests(encoded_log, "test") == EXPECTED_TEST_REQUESTS

    training_requests = list_requests(encoded_log, "training")
    assert [request["history"]["item"] for request in training_requests] == [[], ["7"], []]
    assert [request["candidates"]["item"] for request in training_requests] == [["7"], ["007", "8"], ["7"]]


def test_side_tables_are_joined_with_missing_values(tmp_path):
    encoded_log = load_log(tmp_path)
    assert [request["profile"] for request in list_requests(encoded_log, "validation")] == [{"age": None}]
    assert list_item_ids(encoded_log.log) == ["007", "7", "8", "9", "unlogged"]
    assert str(encoded_log.log.item_features["price"].tolist()) == "[nan, 1.5, 3.0, nan, 4.0]"


def test_request_with_several_timestamps_excludes_its_own_rows_from_its_history(tmp_path):
    encoded_log = load_log(tmp_path, {"spec.toml": f'request = ["page"]{SPEC}'})
    expected = EXPECTED_TEST_REQUESTS[0] | {"candidates": {"item": ["7", "9"], "tab": ["1", "2"]}}
    assert list_requests(encoded_log, "test") == [expected]


def uppercase_header(text):
    header, _, rows = text.partition("\n")
    return f"{header.upper()}\n{rows}"


def convert_labels_to_bool_and_float(text):
    """Write the label `click` as True or False, and `buy` as 1.0 or 0.0."""

    def convert_labels(match):
        page_and_tab, click, buy = match.groups()
        return f"{page_and_tab},{click == '1'},{buy}.0"

    return re.sub(r"(p\d,\d?),([01]),([01])", convert_labels, text)


def format_timestamps(text, template):
    """Replace each timestamp with `template`, filled in with its `minute` and `second`. All are in the same hour."""

    def format_timestamp(match):
        minute, second = divmod(int(match[0]) % 3600, 60)
        return template.format(minute=minute, second=second)

    return TIMESTAMP_PATTERN.sub(format_timestamp, text)


CSV_VARIANTS = {
    "semicolons_and_crlf": lambda text: text.replace(",", ";").replace("\n", "\r\n"),
    "bom_and_title": lambda text: f"\ufeffExport of today\n\n{text}\n",
    "uppercase_header": uppercase_header,
    "bool_and_float_labels": convert_labels_to_bool_and_float,
    "milliseconds": lambda text: TIMESTAMP_PATTERN.sub(r"\g<0>000", text),
    "nanoseconds": lambda text: TIMESTAMP_PATTERN.sub(r"\g<0>000000000", text),
    "iso_with_offset": lambda text: format_timestamps(text, "2023-11-14T23:{minute}:{second}+01:00"),
    "day_first": lambda text: format_timestamps(text, "14/11/2023 22:{minute}:{second}"),
    "serial_date": lambda text: TIMESTAMP_PATTERN.sub(lambda match: f"{int(match[0]) / 86400 + 25569:.10f}", text),
    "compact_date": lambda text: format_timestamps(text, "2023111422{minute}{second}"),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_requests(tmp_path, variant):
    convert_text = CSV_VARIANTS[variant]
    encoded_log = load_log(tmp_path, {name: convert_text(text) for name, text in TABLES.items()})
    assert list_requests(encoded_log, "test") == EXPECTED_TEST_REQUESTS


@pytest.mark.parametrize(
    ("filename", "old_text", "new_text", "message"),
    [
        ("train.csv", "p1,2,0", "p1,2,2", "train.csv, data row 2: '2' in column 'click' is not a label"),
        ("train.csv", "p1,2,0", "p1,2,", "data row 2: the value in column 'click' is not a label"),
        ("test.csv", "ann,9", ",9", "test.csv, data row 1: the value in column 'user' is empty"),
        ("train.csv", str(START_TIME + 120), "17", "'17' in column 'time' is not a plausible time"),
        ("train.csv", str(START_TIME + 240), "", "column 'bought' is empty, but 'buy' is 1"),
        ("items.csv", "unlogged", "8", "items.csv, data row 4: '8' in column 'sku' is a duplicate"),
        ("items.csv", "1.5", "cheap", "'cheap' in column 'price' is not a number"),
        ("items.csv", "unlogged", "Total", "data row 4: 'Total' in column 'sku' labels a row of totals"),
        ("train.csv", "bob,7", "bob,[7]", "data row 2: '[7]' in column 'item' is a list"),
        ("users.csv", "ann", "Ann", "lacks 2 of the log's 2 users"),
        ("spec.toml", '["tab"]', '["tabs"]', "train.csv has no column 'tabs'. Did you mean \"tab\""),
        ("spec.toml", '["tab"]', '["click"]', '"click" has two roles'),
        ("spec.toml", 'numeric = ["price"]', 'numeric = ["prize"]', 'Did you mean "price"'),
        ("spec.toml", '"train.csv"', '""', "train: the path is empty"),
        ("spec.toml", "train =", "train\xa0=", r"""The line is 'train\xa0= "train.csv"'."""),
        ("spec.toml", '"train.csv"', r'"C:\Users\train.csv"', "Write a path with backslashes in single quotes"),
        ("spec.toml", "labels", "lables", "lables: unknown key"),
        ("spec.toml", '"test.csv"', '"train.csv"', "train and test are the same file"),
    ],
)
def test_invalid_input_error_names_the_cause(tmp_path, filename, old_text, new_text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_log(tmp_path, {filename: FILES[filename].replace(old_text, new_text)})


def load_prices(directory, price_texts):
    """Return the parsed prices of the items 7 and 007, given the text of their cells."""
    item_table = "sku;price\n7;{}\n007;{}\n".format(*price_texts)
    log = load_log(directory, {"items.csv": item_table}).log
    return [log.item_features["price"][list_item_ids(log).index(item_id)] for item_id in ("7", "007")]


@pytest.mark.parametrize(
    ("price_texts", "expected"),
    [
        (("1234,5", "1,250"), [1234.5, 1.25]),
        (("1,234.5", "1,250"), [1234.5, 1250]),
        (("1.234,5", "3"), [1234.5, 3]),
        (("1 250", "3"), [1250, 3]),
        (("1.250", "0.5"), [1.25, 0.5]),
        (("1.250", "1.000.000"), [1250, 1_000_000]),
        (("1\N{NARROW NO-BREAK SPACE}234,5", "1 250"), [1234.5, 1250]),
    ],
)
def test_decimal_and_thousands_separators_are_inferred_from_the_column(tmp_path, price_texts, expected):
    assert load_prices(tmp_path, price_texts) == expected


def test_ambiguous_comma_in_a_number_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'1,250' in column 'price' is ambiguous"):
        load_prices(tmp_path, ("3", "1,250"))


def test_three_digits_after_a_dot_are_ambiguous_only_in_a_semicolon_table(tmp_path):
    with pytest.raises(InputError, match=r"row 2: '1\.250' in column 'price' is ambiguous"):
        load_prices(tmp_path, ("3", "1.250"))
    log = load_log(tmp_path, {"items.csv": "sku,price\n7,1.250\n"}).log
    assert log.item_features["price"][list_item_ids(log).index("7")] == 1.25


@pytest.mark.parametrize(
    ("values", "warning"),
    [(("Teen", "TEEN"), "'TEEN' and 'Teen'"), (("\xe9", "e\u0301"), r"'e\u0301' and '\xe9'"), (("true", "TRUE"), None)],
)
def test_categories_that_differ_only_in_spelling_give_a_warning(tmp_path, capsys, values, warning):
    load_log(tmp_path, {"users.csv": "user,age\nann,{}\nbob,{}\n".format(*values)})
    match = re.search("feature 'age' has the values (.*), which", " ".join(capsys.readouterr().err.split()))
    assert (match and match[1]) == warning


def test_ids_written_as_floats_join_with_integer_ids(tmp_path):
    log = load_log(tmp_path, {"items.csv": "sku,price\n7.0,1\n8.0,2\n"}).log
    assert list_item_ids(log) == ["007", "7", "8", "9"]
    assert log.item_features["price"][1:3].tolist() == [1, 2]


def test_encoding_applies_to_every_table_and_is_serialized_only_if_set(tmp_path):
    assert "encoding" not in load_log(tmp_path).log.spec.model_dump()
    for name, text in TABLES.items():
        (tmp_path / name).write_text(text, encoding="utf-16")
    spec = read_impression_spec(DataSource(tmp_path / "spec.toml", encoding="utf-16"))
    assert list_item_ids(read_impressions(spec, with_test=True)) == ["007", "7", "8", "9", "unlogged"]
    assert spec.model_dump()["encoding"] == "utf-16"
