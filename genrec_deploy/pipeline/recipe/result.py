"""The result of a recipe run. Its dump is the run's report.json, so the field names and their order are released."""

from pydantic import Field

from genrec_deploy.core.family import CatalogDiff
from genrec_deploy.core.schema import Json, StrictModel
from genrec_deploy.verify.schema import Report


class StepResult(StrictModel):
    """Whether one step ran, and how long it took."""

    name: str
    skipped: bool  # its cached outputs were up to date
    seconds: float  # the wall-clock time to check the cache, and to run the step if it was not skipped


class ReleaseResult(StrictModel):
    """The release that contains the run's bundles."""

    path: str
    new: bool  # False if the current release already had identical bundles


class RecipeResult(StrictModel):
    """The outcome of `run_recipe`.

    Attributes:
        folder: The run's output directory.
        release: None if a gate failed, or if the recipe has no bundles.
        generated_data: Whether any model was trained or evaluated on synthetic data.
        quality: The test metrics of each model that has data, by model name.
        catalog: The effect of each catalog update, by bundle name.
        model_families: The family of each model, by model name. It is not part of report.json.
    """

    format: int = 1
    passed: bool
    failures: list[str]
    folder: str
    release: ReleaseResult | None
    steps: list[StepResult]
    generated_data: bool
    quality: dict[str, Json]
    catalog: dict[str, CatalogDiff]
    verify: Report
    model_families: dict[str, str] = Field(exclude=True)
