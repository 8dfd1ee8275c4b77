"""How much of a stream goes into each call of `predict`."""

import os

import pytest

from genrec_deploy.core.errors import InputError
from genrec_deploy.runtime.stream import MAX_GPU_BLOCK_COUNT, predict_json_lines

LINE_BYTES = 8


class EchoModel:
    """Returns each request as its response."""

    def __init__(self, device):
        self.device = device

    def predict(self, requests):
        return requests


@pytest.mark.parametrize(
    ("device", "expected_sizes"), [("cpu", [1] * (MAX_GPU_BLOCK_COUNT + 3)), ("cuda", [MAX_GPU_BLOCK_COUNT, 3])]
)
def test_call_on_a_gpu_takes_several_blocks_of_a_file(tmp_path, monkeypatch, device, expected_sizes):
    monkeypatch.setattr("genrec_deploy.data.requests.parsing.READ_BLOCK_BYTES", LINE_BYTES)
    requests = list(range(sum(expected_sizes)))
    path = tmp_path / "requests.jsonl"
    path.write_text("".join(f"{request:{LINE_BYTES - 1}}\n" for request in requests) + "{\n0\n")
    batches = []
    with path.open("rb") as stream, pytest.raises(InputError, match=f"line {len(requests) + 1}: not JSON"):
        batches.extend(predict_json_lines(EchoModel(device), stream, "a test"))
    assert list(map(len, batches)) == expected_sizes
    assert [response for batch in batches for response in batch] == requests


def test_call_on_a_gpu_does_not_wait_for_the_rest_of_a_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with os.fdopen(read_descriptor, "rb") as stream, os.fdopen(write_descriptor, "wb", buffering=0) as writer:
        batches = predict_json_lines(EchoModel("cuda"), stream, "a test")
        writer.write(b"1\n2\n3")
        assert next(batches) == [1, 2]
        writer.write(b"4\n5")
        writer.close()
        assert list(batches) == [[34, 5]]
