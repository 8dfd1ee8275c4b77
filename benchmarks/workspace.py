"""The directory in which the benchmarks create their models, and the subprocesses that create them."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

REPOSITORY_ROOT = Path(__file__).parents[1]
MEMORY_POLL_SECONDS = 0.05


class MissingInputError(Exception):
    """A section needs a data set or an environment that is absent. The message names it."""


@dataclass(frozen=True)
class JobResult:
    """The measurements of one subprocess. The field names are the keys of a `.job` file.

    Attributes:
        seconds: The wall-clock time.
        peak_mb: The sampled peak of its private memory. Mapped files are excluded, because the system can evict them.
        result: The JSON document that it printed, or None if its output was discarded.
    """

    seconds: float
    peak_mb: int
    result: Any = None

    def format_cost(self) -> dict[str, str]:
        """Return the table cells "Time" and "Peak memory"."""
        decimals = 1 if self.seconds < 10 else 0
        memory = f"{self.peak_mb} MB" if self.peak_mb < 1000 else f"{self.peak_mb / 1000:.1f} GB"
        return {"Time": f"{self.seconds:,.{decimals}f} s", "Peak memory": memory}


@dataclass(frozen=True)
class Workspace:
    """The settings that all sections have in common. A job that fails raises `subprocess.CalledProcessError`.

    Attributes:
        directory: The working directory of every job, so a relative path in a job's arguments starts there.
        threads: The thread count of every model and job.
        data_directory: The directory of the public data sets.
        teacher_path: A teacher checkpoint for Instruments, or None to train one.
    """

    directory: Path
    threads: int = 2
    data_directory: Path | None = None
    teacher_path: Path | None = None

    def get_data_path(self, relative_path: str) -> Path:
        """Return the path of a public data set's file. Raise MissingInputError if it is absent."""
        if not self.data_directory or not (self.data_directory / relative_path).exists():
            raise MissingInputError(f"{relative_path} in the --data directory")
        return self.data_directory / relative_path

    def run_python(self, *arguments: object) -> JobResult:
        """Run the Python interpreter with `arguments`, and discard its standard output."""
        return self._measure_process(arguments, subprocess.DEVNULL)

    def run_cli(self, *arguments: object) -> JobResult:
        """Run a `genrec-deploy` command with `--json`, and parse its output."""
        with tempfile.TemporaryFile() as stdout:
            job = self._measure_process(["-m", "genrec_deploy", *arguments, "--json"], stdout)
            stdout.seek(0)
            return dataclasses.replace(job, result=json.load(stdout))

    def build_artifact(self, name: str, *arguments: object) -> JobResult:
        """Run a command with `-o name`, unless this directory already has the record of that job.

        The cache key is `name` alone, so one name must always come with the same `arguments`.
        """
        record_path = self.directory / f"{name}.job"
        if not record_path.exists():
            job = self.run_cli(*arguments, "-o", name, "--force")
            record_path.write_text(json.dumps(dataclasses.asdict(job)))
        return JobResult(**json.loads(record_path.read_text()))

    def measure_export(
        self, checkpoint: str, target: str = "onnx", precision: str = "fp32", *options: object
    ) -> JobResult:
        """Export `checkpoint` through `build_artifact`, and return the job's measurements."""
        name = f"{checkpoint}-{target}-{precision}"
        return self.build_artifact(name, "export", checkpoint, "--target", target, "--precision", precision, *options)

    def export_bundle(self, checkpoint: str, target: str = "onnx", precision: str = "fp32", *options: object) -> Path:
        """Export `checkpoint` through `build_artifact`, and return the bundle's absolute path."""
        job = self.measure_export(checkpoint, target, precision, *options)
        return self.directory / job.result["path"]

    def _measure_process(self, arguments: Sequence[object], stdout: IO[bytes] | int) -> JobResult:
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads), "PYTHONPATH": str(REPOSITORY_ROOT)}
        peak_bytes = 0
        start = time.perf_counter()
        process = psutil.Popen(command, cwd=self.directory, stdout=stdout, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):  # the process may exit at any time
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
            time.sleep(MEMORY_POLL_SECONDS)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return JobResult(time.perf_counter() - start, round(peak_bytes / 1e6))
