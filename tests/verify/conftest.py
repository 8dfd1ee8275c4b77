"""Fixtures for the tests of `verify`."""

import pytest

SMALL_LOG_USER_COUNT = 300  # the quality gate requires 200


@pytest.fixture(scope="session")
def small_log_path(log_path, tmp_path_factory):
    """The events of the first `SMALL_LOG_USER_COUNT` users of `log_path`. `verify`'s time grows with the user count."""
    users = {f"u{index}" for index in range(SMALL_LOG_USER_COUNT)}
    header, *rows = log_path.read_text().splitlines(keepends=True)
    selected_rows = [row for row in rows if row.partition(",")[0] in users]
    path = tmp_path_factory.mktemp("small-log") / "log.csv"
    path.write_text("".join([header, *selected_rows]))
    return path
