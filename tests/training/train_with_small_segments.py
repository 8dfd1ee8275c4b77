"""The command line, with item tables of several segments, in fp32: `python -m ... [--kill-after STEPS] ARGUMENTS`."""

import itertools
import os
import signal
import sys

from genrec_deploy.cli import main
from genrec_deploy.core import devices
from genrec_deploy.training import sharded_table
from genrec_deploy.training.optimizer import Optimizer

SEGMENT_ROW_COUNT = 15  # odd, so that two shards differ; the last segment of 31 rows leaves one process no row


def patch_training(set_attribute):
    set_attribute(sharded_table, "SEGMENT_ROW_COUNT", SEGMENT_ROW_COUNT)
    set_attribute(devices, "get_training_precision", lambda _: "fp32")  # in bf16, a matmul's shape affects its rounding


def kill_after_steps(step_count):
    original_step = Optimizer.step
    step_indices = itertools.count()

    def step_or_kill(*arguments):
        if next(step_indices) == step_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return original_step(*arguments)

    Optimizer.step = step_or_kill


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if arguments[0] == "--kill-after":
        kill_after_steps(int(arguments[1]))
        arguments = arguments[2:]
    patch_training(setattr)
    main(arguments)
