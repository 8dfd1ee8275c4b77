"""`predict --data`, which writes the recommendations for each user of a log."""

import duckdb
import pytest

import genrec_deploy
from genrec_deploy.pipeline import batch_scoring
from tests.support import run_cli, run_cli_expecting_error

HISTORIES = {"007": ["17", "4", "9"], "é\"'": ["unknown", "4"], "7": list(map(str, range(40)))}


@pytest.fixture
def log_file(tmp_path):
    """A log with other column names, whose rows are newest first."""
    rows = [(user, item, time) for user, items in HISTORIES.items() for time, item in reversed(list(enumerate(items)))]
    lines = ['"{}",{},{}'.format(user.replace('"', '""'), item, 1700000000 + time) for user, item, time in rows]
    (tmp_path / "log.csv").write_text("\n".join(["who,item,time", *lines]), encoding="utf-8")
    return tmp_path / "log.csv"


def test_file_has_each_users_response_to_their_entire_sequence(bundle, log_file, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_scoring, "USERS_PER_CALL", 2)
    output_path = tmp_path / "it's new/scores.parquet"
    run_cli("predict", bundle, "--data", log_file, "--column", "user=who", "-o", output_path, "-k", 3, "--exclude-seen")

    responses = genrec_deploy.load(bundle).predict([{"history": items} for items in HISTORIES.values()], 3, True)
    table = duckdb.read_parquet(str(output_path))
    assert table.columns == ["user", "rank", "item", "score"]
    assert table.fetchall() == [
        (user, index + 1, response["items"][index], pytest.approx(response["scores"][index], abs=1e-5))
        for user, response in zip(HISTORIES, responses, strict=True)
        for index in range(3)
    ]


def test_invalid_options_leave_the_output_unchanged(bundle, init_ranker, log_file, tmp_path):
    output_path = tmp_path / "scores.parquet"
    output_path.write_text("yesterday")
    data_options = ("--data", log_file, "--column", "user=who")
    for arguments, message in (
        ((bundle, *data_options, "-o", output_path), "Pass --force"),
        ((bundle, *data_options, "-o", output_path, "--force", "-k", 99), "beam width"),
        ((init_ranker(), *data_options, "-o", output_path, "--force"), "needs a retrieval model"),
        ((bundle, "--data", output_path, "-o", output_path, "--force"), "would replace the log"),
        ((bundle, *data_options, "-o", tmp_path / "scores.csv"), "ends in .parquet"),
        ((bundle, *data_options), "--data with -o"),
        ((bundle, "--requests", log_file, "-o", output_path), "either --requests"),
    ):
        assert message in run_cli_expecting_error("predict", *arguments)
    assert output_path.read_text() == "yesterday"
