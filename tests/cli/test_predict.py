"""The `predict` command, on files, pipes and malformed lines."""

import json
import subprocess
import sys

import pytest

import genrec_deploy
from tests.support import assert_same_responses, run_cli


def test_file_with_bom_crlf_and_blank_lines_gives_the_responses_of_load(bundle, tmp_path):
    requests = [{"history": [index % 700, "x"]} for index in range(4000)]  # more than one read of the file
    requests_path = tmp_path / "requests.jsonl"
    requests_path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, requests))).encode())
    lines = run_cli("predict", bundle, "--requests", requests_path, "-k", 3).stdout.splitlines()
    expected = genrec_deploy.load(bundle).predict(requests, k=3)
    assert_same_responses([json.loads(line) for line in lines], expected)


def test_each_line_of_a_pipe_gets_its_response_before_the_next_is_sent(bundle):
    command = [sys.executable, "-m", "genrec_deploy", "predict", bundle, "--requests", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for item in ("first", "second"):
            print(json.dumps({"history": [item]}), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["unknown"] == [item]
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        pytest.param(b'{"history": [1,', "line 3: not JSON", id="truncated"),
        pytest.param(b"\xff\xfe", "line 3: not JSON", id="invalid-utf8"),
        pytest.param(b"[" * 100_000, "line 3: not JSON", id="deeply-nested"),
        pytest.param(b'{"items": [1]}', "line 3: unknown field 'items'", id="unknown-field"),
        pytest.param(b"7", "line 3: found 7, not a request", id="not-an-object"),
        pytest.param(b"1" * (17 << 20), "line 3 is over 16 MiB", id="oversized"),
    ],
)
def test_malformed_line_is_reported_after_the_responses_to_earlier_lines(bundle, tmp_path, line, expected_message):
    requests_path = tmp_path / "requests.jsonl"
    requests_path.write_bytes(b'{"history": []}\n\n' + line + b'\n{"history": []}\n')
    result = run_cli("predict", bundle, "--requests", requests_path, code=2)
    assert len(result.stdout.splitlines()) == 1
    assert len(result.stderr.splitlines()) == 1
    assert f"requests.jsonl, {expected_message}" in result.stderr
