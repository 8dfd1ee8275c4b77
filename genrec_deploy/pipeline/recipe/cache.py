"""A content-addressed cache that skips the steps whose inputs, settings and outputs are unchanged."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from genrec_deploy.artifacts.atomic import replace_file
from genrec_deploy.artifacts.manifest import hash_path
from genrec_deploy.core import devices
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.pipeline.recipe.digest import compute_digest
from genrec_deploy.pipeline.recipe.result import StepResult
from genrec_deploy.pipeline.recipe.steps.base import Step
from genrec_deploy.runtime.machine import describe_environment
from genrec_deploy.targets import list_target_distributions

RECORD_FILENAME = ".genrec-deploy-run"


class StepRecord(TypedDict):
    """What the record file stores for a completed step."""

    keys: list[str]  # the step is skipped if its current key is one of these
    settings: str  # the digest of its warm-start key
    outputs: list[str]  # the hash of each output
    result: Any  # what `Step.run` returned


def read_record(output_directory: Path) -> Json | None:
    """Return the contents of the record file in `output_directory`, or None if it is missing or corrupt."""
    try:
        return dict(json.loads((output_directory / RECORD_FILENAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


class StepCache:
    """Runs steps, and records their keys and output hashes in `output_directory`.

    With `force`, existing records are ignored, so every step runs and none warm-starts.
    """

    def __init__(self, output_directory: Path, recipe_path: Path, force: bool) -> None:
        """Read the record file, if there is one, and this machine's hardware and library versions."""
        self.output_directory = output_directory
        self._recipe_path = recipe_path
        self._force = force
        self._path_hashes: dict[Path, str] = {}
        # The core count is not part of a key, but the instruction set is.
        self._environment: Json = describe_environment() | {"cores": None, "cpu_features": devices.get_cpu_features()}
        self._records = self._read_records()

    def check_steps(self, steps: Sequence[Step]) -> None:
        """Check that the external inputs exist, and call `check` on each step that may run. Write nothing."""
        pending_outputs: set[Path] = set()
        for step in steps:
            inputs = {path for path in step.inputs if path}
            for path in inputs - pending_outputs:
                path.stat()  # raises if the input is missing
            if inputs & pending_outputs or not self._is_up_to_date(step):
                step.check()
                pending_outputs.update(step.outputs)

    def sync_records(self) -> None:
        """Reload and write the record file. Call this with the run lock held, since another run may have changed it."""
        records = self._read_records()
        if records != self._records:
            self._records = records
            self._path_hashes = {}
        self._write_records()

    def run_step(self, step: Step) -> StepResult:
        """Run and record `step`, unless it is up to date."""
        start_time = time.monotonic()
        is_skipped = self._is_up_to_date(step)
        if is_skipped:
            log_info(f"{step.name}: unchanged")
        else:
            log_info(f"{step.name}: running")
            self._run_and_record(step)
        return StepResult(name=step.name, skipped=is_skipped, seconds=round(time.monotonic() - start_time, 2))

    def get_result(self, step_name: str) -> Any:
        """Return what a completed step's `run` returned, in this run or an earlier one."""
        return self._records[step_name]["result"]

    def _run_and_record(self, step: Step) -> None:
        key = self._compute_key(step, step.inputs)  # before the step runs, since it may overwrite an input
        warm_start_digest = compute_digest(step.warm_start_key)
        previous = self._records.get(step.name)
        has_same_settings = previous is not None and previous.get("settings") == warm_start_digest
        result = step.run(can_warm_start=has_same_settings and self._has_intact_outputs(step))

        for path in step.outputs:
            self._path_hashes.pop(path, None)
        aliased_inputs = [step.input_aliases.get(path, path) if path else None for path in step.inputs]
        self._records[step.name] = StepRecord(
            keys=[key, self._compute_key(step, aliased_inputs)],
            settings=warm_start_digest,
            outputs=[self._get_hash(path) for path in step.outputs],
            result=result,
        )
        self._write_records()

    def _read_records(self) -> dict[str, StepRecord]:
        if self._force:
            return {}
        return (read_record(self.output_directory) or {}).get("steps", {})

    def _write_records(self) -> None:
        contents = {"recipe": str(self._recipe_path), "steps": self._records}
        with replace_file(self.output_directory / RECORD_FILENAME) as file:
            file.write(json.dumps(contents, indent=1).encode())

    def _get_hash(self, path: Path) -> str:
        """Return the hash of a file or directory. The first call for `path` reads all of its contents."""
        if path not in self._path_hashes:
            self._path_hashes[path] = hash_path(path)
        return self._path_hashes[path]

    def _compute_key(self, step: Step, inputs: Sequence[Path | None]) -> str:
        """Return the digest of the step's settings, the contents of `inputs`, the environment and its version."""
        # The step's version replaces this package's version, so that an upgrade reruns only the steps that changed.
        ignored_names = {"genrec-deploy"}
        if not step.uses_compilers:
            ignored_names.update(list_target_distributions())  # no checkpoint depends on a target's libraries
        versions = self._environment["libraries"]
        libraries = {name: version for name, version in versions.items() if name not in ignored_names}
        input_hashes = [self._get_hash(path) if path else None for path in inputs]
        return compute_digest(step.cache_key, input_hashes, self._environment | {"libraries": libraries}, step.version)

    def _has_intact_outputs(self, step: Step) -> bool:
        output_hashes = [self._get_hash(path) if path.exists() else None for path in step.outputs]
        return output_hashes == self._records[step.name]["outputs"]

    def _is_up_to_date(self, step: Step) -> bool:
        return (
            step.name in self._records
            and self._compute_key(step, step.inputs) in self._records[step.name]["keys"]
            and self._has_intact_outputs(step)
        )
