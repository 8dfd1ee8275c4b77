"""Reading one log with a cutoff time, derived labels, lists and vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource

LOG = """\
user,item,time,Rating,event,bought,bought_at
a,1,2024-01-01,5,Purchase,1,2024-01-02
a,2,2024-01-02,3.5,view,1,2024-01-09
a,3,2024-01-03,,cart,0,
a,1,2024-01-04,4,it's,0,
"""
SPEC = {
    "log": '"log.csv"',
    "split_at": "2024-01-03",
    "user": '"user"',
    "item": '"item"',
    "time": '"time"',
    "label_rules": '{ liked = { column = "rating", min = 4 } }',
}
EXPECTED_GENRES = [["Action", "Sci, Fi"], [], ["7"]]
EXPECTED_VECTORS = [[0.5, -2], [], [3, 4]]


def read_log(directory, with_test=True, **keys):
    """Read `LOG` as `SPEC` describes it, with these TOML `keys` added, or removed if None."""
    (directory / "log.csv").write_text(LOG)
    lines = [f"{key} = {value}" for key, value in (SPEC | keys).items() if value is not None]
    (directory / "spec.toml").write_text("\n".join(lines))
    spec = read_impression_spec(DataSource(directory / "spec.toml"))
    return read_impressions(spec, with_test)


def read_item_feature(directory, cells, **keys):
    """Return the feature "value" of an item table with these cells: text in a CSV file, and else a Parquet file."""
    if isinstance(cells[0], str):
        file_name = "items.csv"
        lines = ['{},"{}"'.format(item, cell.replace('"', '""')) for item, cell in enumerate(cells, 1)]
        (directory / file_name).write_text("\n".join(["item,value", *lines]))
    else:
        file_name = "items.parquet"
        pq.write_table(pa.table({"item": [1, 2, 3], "value": cells}), directory / file_name)
    log = read_log(directory, items=f'{{ file = "{file_name}", features = ["value"] }}', **keys)
    return log.item_features["value"].tolist()


@pytest.mark.parametrize("split_at", ["2024-01-03", '"2024-01-03"', "2024-01-03T01:00:00+01:00", "1704240000"])
def test_rows_up_to_the_cutoff_are_for_training(tmp_path, split_at):
    assert read_log(tmp_path, split_at=split_at).is_test.tolist() == [False, False, False, True]
    assert len(read_log(tmp_path, with_test=False, split_at=split_at).labels) == 3


def test_training_does_not_see_a_label_that_arrives_after_the_cutoff(tmp_path):
    keys = {"labels": '["bought"]', "label_time": '{ bought = "bought_at" }'}
    assert read_log(tmp_path, with_test=False, **keys).labels[:, 0].tolist() == [1, 0, 0]
    assert read_log(tmp_path, **keys).labels[:, 0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("rule", "expected_labels"),
    [
        ('column = "rating", min = 4', [1, 0, 0, 1]),
        ('column = "rating", min = 3.5, max = 4', [0, 1, 0, 1]),
        ('column = "rating", equals = 4.0', [0, 0, 0, 1]),
        ('column = "event", equals = "purchase"', [1, 0, 0, 0]),
        ('column = "event", equals = ["cart", "it\'s"]', [0, 0, 1, 1]),
    ],
)
def test_rule_derives_a_label(tmp_path, rule, expected_labels):
    assert read_log(tmp_path, label_rules=f"{{ label = {{ {rule} }} }}").labels[:, 0].tolist() == expected_labels


def test_source_of_a_label_is_only_a_feature_of_the_history(tmp_path):
    log = read_log(tmp_path, features='["RATING", "event"]')
    assert (list(log.features), list(log.outcomes)) == (["event"], ["RATING"])


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"split_at": None}, "log needs a split_at"),
        ({"split_at": "2023-01-01"}, "nothing to train on"),
        ({"split_at": "2025-01-01"}, "nothing to test on"),
        ({"split_at": '"soon"'}, "split_at .* not a valid time"),
        ({"train": '"log.csv"'}, "either log and split_at, or train and test"),
        ({"label_rules": '{ a = { column = "rating" } }'}, "either equals, or"),
        ({"label_rules": '{ a = { column = "rating", min = 2, max = 1 } }'}, "exceeds max"),
        ({"label_rules": '{ a = { column = "event", min = 1 } }'}, "data row 1: 'Purchase' .* is not a number"),
        ({"labels": '["rating"]', "label_rules": None}, "derive the label from this column"),
        ({"features": '["4"]'}, "gives a label away"),
        ({"labels": '["bought"]', "features": '["Bought"]'}, "gives a label away"),
        ({"features": '["rating"]', "label_time": '{ liked = "bought_at" }'}, "show it too early"),
        ({"features": '["event"]', "vectors": '["event"]'}, r"\[items\] or \[users\]"),
        ({"features": '["event"]', "numeric": '["event"]', "multi_valued": '{ event = "|" }'}, "more than one of"),
    ],
)
def test_invalid_description_is_rejected(tmp_path, keys, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_log(tmp_path, **keys)


@pytest.mark.parametrize(
    ("cells", "separator"),
    [
        (["Action|Sci, Fi", "", "7"], "|"),
        (["Action :: Sci, Fi ::", "::", " 7"], "::"),
        (['["Action", "Sci, Fi"]', "[]", "[7]"], "|"),
        (["['Action', 'Sci, Fi']", "", "['7']"], None),
        (["['Action' 'Sci, Fi']", "[]", "['7']"], None),
        ([["Action", None, "Sci, Fi"], None, ["7"]], None),
    ],
)
def test_each_form_of_a_list_gives_the_same_values(tmp_path, cells, separator):
    multi_valued = separator and f'{{ value = "{separator}" }}'
    assert read_item_feature(tmp_path, cells, multi_valued=multi_valued) == EXPECTED_GENRES


def test_undeclared_text_stays_one_category_with_a_warning(tmp_path, capsys):
    cells = ["[0,10]", "[10,20]", "[20,30]"]
    assert read_item_feature(tmp_path, cells) == cells
    assert 'give it the separator "," in `multi_valued`' in capsys.readouterr().err


@pytest.mark.parametrize(
    "cells",
    [
        ["[0.5, -2]", "", "[3, 4]"],
        ["0.5,-2", "NA", "3,4"],
        ["[ 0.5 -2. ]", "[]", "[3. 4.]"],
        [[0.5, -2], None, [3, 4]],
        [np.array([0.5, -2], np.float32), np.empty(0, np.float32), np.array([3, 4], np.float32)],
    ],
)
def test_each_form_of_a_vector_gives_the_same_values(tmp_path, cells):
    assert read_item_feature(tmp_path, cells, vectors='["value"]') == EXPECTED_VECTORS


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        (["[1, 2]", "[1]", ""], "data row 2: .* does not have 2 numbers"),
        (["[1, 2]", "[1 ... 2]", ""], "data row 2: .* not a list of finite numbers"),
        (["[1, 2]", "[1, nan]", ""], "not a list of finite numbers"),
        (["[1, 2]", "[1, 1e99]", ""], "not a list of finite numbers"),
        ([[1, None], [1, 2], None], "data row 1: .* not a list of finite numbers"),
        (["", "", "[]"], "has no vector in any row"),
    ],
)
def test_invalid_vector_is_rejected(tmp_path, cells, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_item_feature(tmp_path, cells, vectors='["value"]')


def test_undeclared_vectors_are_not_read_as_lists_of_categories(tmp_path):
    with pytest.raises(InputError, match="Name the feature in `vectors`"):
        read_item_feature(tmp_path, [[0.5, -2], None, [3, 4]])
