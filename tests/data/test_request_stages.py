"""The order in which `run_stages` encodes, runs and decodes batches, and the threads on which it does so."""

import subprocess
import sys
import threading
from collections import defaultdict

import pytest

from genrec_deploy.core.devices import record_device_time
from genrec_deploy.data.requests.stages import run_stages

GROUPS = [[3, 0], [4], [1, 2], [5]]
EXPECTED_RESPONSES = [{"request": index} for index in range(6)]
DEADLOCK_TIMEOUT_SECONDS = 60

# A server's thread goes on predicting after the main thread has returned.
LATE_THREAD_SCRIPT = """
import threading
from genrec_deploy.data.requests.stages import run_stages

def serve():
    threading.main_thread().join()
    print(run_stages([[1], [0]], list, list, lambda batch, output: output, "cuda"))

threading.Thread(target=serve).start()
"""


class RecordedStages:
    """Stages that record each call as (stage, batch index), and raise an error in the call `failing_call`."""

    def __init__(self, device, failing_call=None):
        self.device = device
        self.failing_call = failing_call
        self.calls = []
        self.threads = defaultdict(set)
        self.is_encoded = [threading.Event() for _ in GROUPS]

    def record_call(self, stage, group):
        call = (stage, GROUPS.index(group))
        self.calls.append(call)
        self.threads[stage].add(threading.current_thread())
        if call == self.failing_call:
            raise ArithmeticError(f"{stage} failed")

    def encode_group(self, group):
        self.record_call("encode", group)
        self.is_encoded[GROUPS.index(group)].set()
        return group

    def run_batch(self, group):
        self.record_call("launch", group)
        with record_device_time():
            # The device does not finish until the next batch is encoded, which only an overlap allows.
            if not self.failing_call and group != GROUPS[-1]:
                assert self.is_encoded[GROUPS.index(group) + 1].wait(DEADLOCK_TIMEOUT_SECONDS)
        return [{"request": index} for index in group]

    def decode_output(self, group, output):
        self.record_call("decode", group)
        return output

    def predict(self):
        return run_stages(GROUPS, self.encode_group, self.run_batch, self.decode_output, self.device)


def test_gpu_encodes_the_next_batch_and_decodes_the_previous_one_after_each_launch():
    stages = RecordedStages("cuda")
    assert stages.predict() == EXPECTED_RESPONSES
    assert [f"{stage} {index}" for stage, index in stages.calls] == [
        "encode 0",
        *("launch 0", "encode 1"),
        *("launch 1", "decode 0", "encode 2"),
        *("launch 2", "decode 1", "encode 3"),
        *("launch 3", "decode 2"),
        "decode 3",
    ]
    assert stages.threads["launch"] == {threading.current_thread()}


def test_cpu_encodes_every_batch_first_and_uses_no_other_thread():
    stages = RecordedStages("cpu")
    assert stages.predict() == EXPECTED_RESPONSES
    assert [stage for stage, _ in stages.calls] == ["encode"] * 4 + ["launch", "decode"] * 4
    assert set().union(*stages.threads.values()) == {threading.current_thread()}


@pytest.mark.parametrize("failing_call", [("encode", 2), ("launch", 1), ("decode", 0)])
def test_error_in_any_stage_stops_the_call_and_its_worker(failing_call):
    stages = RecordedStages("cuda", failing_call)
    with pytest.raises(ArithmeticError, match=f"{failing_call[0]} failed"):
        stages.predict()
    assert ("launch", 2) not in stages.calls
    (worker,) = stages.threads["encode"] - {threading.current_thread()}
    assert not worker.is_alive()


def test_thread_that_outlives_the_main_thread_can_predict():
    assert subprocess.check_output([sys.executable, "-c", LATE_THREAD_SCRIPT], text=True).strip() == "[0, 1]"
