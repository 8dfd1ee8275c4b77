"""The interface of a step, the context that steps are built from, and their execution order."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from genrec_deploy.pipeline.recipe.schema import TEACHER_NAME, Recipe


@dataclass(frozen=True)
class RunContext:
    """A recipe, the directory that its paths are relative to, and the directory that its steps write to."""

    recipe: Recipe
    base_directory: Path
    output_directory: Path

    @property
    def teacher_path(self) -> Path:
        return self.output_directory / TEACHER_NAME

    @property
    def tokenized_catalog_path(self) -> Path:
        """The catalog that `[tokenize]` writes."""
        return self.output_directory / "catalog.json"

    def resolve_path(self, path: Path) -> Path:
        """Return the location of a path that the recipe names."""
        return self.base_directory / path

    def resolve_optional_path(self, path: Path | None) -> Path | None:
        """Return the location of a path that the recipe names, or None if the key is not set."""
        return self.resolve_path(path) if path else None

    def resolve_config_name(self, name: str) -> str:
        """Return the location of a preset or layout file. The name of a built-in one is returned unchanged."""
        return str(self.base_directory / name) if name.endswith(".toml") else name


class Step(ABC):
    """A unit of work that `StepCache` skips when it is up to date.

    The constructor does the inexpensive validation, so it may read configuration files and raise, but writes nothing.

    Existing run directories store digests of `cache_key`, `warm_start_key` and the contents of `inputs`. Keep the order
    of a key's fields, and the order of the inputs.

    Attributes:
        version: Increase it when a code change alters what the step produces from the same inputs and settings. That
            reruns this kind of step, and the steps that read its outputs. No other code change reruns anything.
        run_first: Whether the step is fast, and should run before any training that it does not depend on.
        uses_compilers: Whether the outputs depend on the versions of the targets' `distribution_names`.
        name: The key of the step's record, and its name in progress messages and in the report.
        cache_key: The settings that determine the outputs.
        inputs: The user's files and the outputs of earlier steps. None stands for an optional input that is absent.
        input_aliases: Maps an input to an output. The step stays up to date if that output replaces the input.
    """

    version: ClassVar[int]
    run_first: ClassVar[bool] = False
    uses_compilers: ClassVar[bool] = False

    name: str
    cache_key: object
    inputs: Sequence[Path | None] = ()
    outputs: Sequence[Path] = ()
    input_aliases: Mapping[Path, Path] = {}

    @property
    def warm_start_key(self) -> object:
        """The settings that must be unchanged for the step to continue from its previous outputs."""
        return self.cache_key

    def check(self) -> None:  # noqa: B027
        """Do the expensive validation. If this step may run, this is called before any step runs."""

    @abstractmethod
    def run(self, can_warm_start: bool) -> object:
        """Write the outputs, and return a JSON value for the report.

        Args:
            can_warm_start: Whether the previous outputs are intact and were produced with the same `warm_start_key`.
        """


def order_steps(steps: Sequence[Step]) -> list[Step]:
    """Move the `run_first` steps to the front where their inputs allow, so that a bad import fails before training."""
    early_steps: list[Step] = []
    late_steps: list[Step] = []
    for step in steps:
        depends_on_late_step = any(path in step.inputs for late_step in late_steps for path in late_step.outputs)
        if step.run_first and not depends_on_late_step:
            early_steps.append(step)
        else:
            late_steps.append(step)
    return early_steps + late_steps
