"""The protocols that a model family implements. The runtime, `export` and `verify` use a family through them alone.

Every protocol is generic in the family's own types:

    ModelT      what `load` returns, for a bundle or a checkpoint
    EagerT      the subtype of ModelT that runs a checkpoint in eager PyTorch
    EvalSetT    held-out requests with their targets
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Self, TypeVar

from genrec_deploy.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from genrec_deploy.artifacts.manifest import Bundle, Checkpoint
    from genrec_deploy.core.devices import Device, Precision
    from genrec_deploy.core.gates import GateCheck
    from genrec_deploy.core.graph import Graph, Runners
    from genrec_deploy.core.parity_plan import IntermediateOutputs, ParityCase, ParityPlan
    from genrec_deploy.core.parity_result import ParityResult, Tolerance
    from genrec_deploy.core.schema import Json
    from genrec_deploy.core.text_blocks import Block
    from genrec_deploy.data.source import DataSource
    from genrec_deploy.training.job import TrainingJob

Split = Literal["test", "validation"]
MetricSummary = dict[str, dict[str, float | None]]  # model name -> column title -> value
CATALOG_ITEM_ROLE = "catalog_item"  # the --column role that names a catalog's item column, and never a log's


class Predictor(Protocol):
    """What `load` returns. A family's own predictor may add keyword options to `predict`."""

    def predict(self, requests: Sequence[Mapping[str, Any]], *args: Any, **options: Any) -> list[Json]: ...


class EvalSet(Protocol):
    """Held-out data. Only its family reads the targets."""

    @property
    def requests(self) -> Sequence[Json]: ...


@dataclass(frozen=True)
class CatalogSource:
    """The file of `--catalog`, with the options for reading it."""

    path: Path
    columns: Mapping[str, str] = field(default_factory=dict)  # a role, such as "item" -> the name of its column
    encoding: str | None = None  # None is UTF-8
    first_id: int | None = None  # the ID of the first item of a matrix


@dataclass(frozen=True)
class CatalogDiff:
    """The effect of a catalog update, as item counts."""

    live: int  # servable after the update
    added: int
    restored: int
    withdrawn: int
    recoded: int = 0  # known items with a different semantic ID
    updated: int = 0  # known items with different side features

    @classmethod
    def from_masks(cls, live_before: np.ndarray, live_after: np.ndarray, recoded: int = 0, updated: int = 0) -> Self:
        """Count the changes between two boolean masks of live items. New items are at the end of `live_after`."""
        known_live_after = live_after[: len(live_before)]
        return cls(
            live=int(live_after.sum()),
            added=int(live_after[len(live_before) :].sum()),
            restored=int((known_live_after & ~live_before).sum()),
            withdrawn=int((live_before & ~known_live_after).sum()),
            recoded=recoded,
            updated=updated,
        )


@dataclass(frozen=True)
class MetricDelta:
    """One quality metric of a bundle and of its baseline bundle, on the same requests."""

    measure: str  # the metric's name
    bundle: float
    baseline: float
    loss: float  # positive if the bundle is worse
    noise: float  # the half-width of the 95% confidence interval of `loss`
    margin: float  # the largest `loss` that passes


ModelT = TypeVar("ModelT", bound=Predictor)
EagerT = TypeVar("EagerT", bound=Predictor)
EvalSetT = TypeVar("EvalSetT", bound=EvalSet)
ModelT_contra = TypeVar("ModelT_contra", bound=Predictor, contravariant=True)
EagerT_co = TypeVar("EagerT_co", bound=Predictor, covariant=True)
EagerT_contra = TypeVar("EagerT_contra", bound=Predictor, contravariant=True)


class ServingProtocol(Protocol[ModelT, EagerT_co]):
    """Loads artifacts as predictors. Only `load_eager_model` may import torch."""

    @property
    def tolerances(self) -> Mapping[Precision, Tolerance]:
        """The parity tolerance for fp32, and the minimum smoke test tolerance for each other precision."""

    def resolve_limits(self, overrides: Mapping[str, Any]) -> Json:
        """Validate `overrides`, and return every serving limit with defaults filled in.

        The result must include "max_batch", the maximum number of requests in a graph call, which `package` reads.
        """

    def load_eager_model(
        self,
        checkpoint: Checkpoint,
        limits: Json,
        device: Device,
        precision: Precision,
        threads: int | None,
        bundle: Bundle | None = None,
    ) -> EagerT_co:
        """Load `checkpoint` in eager PyTorch. With `bundle`, apply that bundle's catalog update to the model."""

    def load_compiled_model(self, bundle: Bundle, runners: Runners) -> ModelT:
        """Return a predictor that encodes requests with the tables of `bundle` and runs the graphs in `runners`.

        On a GPU, the runners pad each axis that has buckets, and the predictor must slice the padded outputs.
        """

    def get_predict_options(self, model: ModelT) -> Json:
        """Return the keyword options of a typical `predict` call."""

    def check_golden_outputs(self, model: ModelT, golden_outputs: Json, tolerance: Tolerance) -> ParityResult:
        """Run the requests that `build_golden_outputs` stored, and compare with the stored responses."""

    def build_warmup_request(self, golden_outputs: Json) -> Json:
        """Return the request that Triton Inference Server sends to warm up a model, from the stored "requests".

        Every later version of the model receives it too, so it must omit whatever retraining may remove, such as a
        feature.
        """

    def describe_artifact(self, artifact: Checkpoint | Bundle) -> Json:
        """Return the family's part of `inspect --json`. It must include "config"."""

    def tabulate_description(self, description: Json) -> list[Block]:
        """Return the text and tables that `inspect` prints for a result of `describe_artifact`."""


class ExportProtocol(Protocol[EagerT]):
    """Turns an eager model into a bundle's graphs and files."""

    def build_graphs(self, eager: EagerT, precision: Precision, data_dependent: bool) -> dict[str, Graph]:
        """Return the modules to export, by graph name. `data_dependent` allows shapes that depend on input values."""

    def save_tables(self, eager: EagerT, bundle_directory: Path) -> None:
        """Write the bundle's files that a catalog update may change."""

    def save_embeddings(self, eager: EagerT, bundle_directory: Path) -> None:
        """Write the weights that are inputs of the graphs, if there are any."""

    def build_golden_outputs(self, eager: EagerT) -> Json:
        """Return generated "requests" with eager's "responses", which a bundle stores for its smoke test."""

    def update_catalog(self, eager: EagerT, source: CatalogSource, origin: Json) -> tuple[EagerT, CatalogDiff]:
        """Return the same weights over the items in `source`. `origin` is from the checkpoint's manifest."""

    def update_attributes(self, eager: EagerT, source: DataSource) -> tuple[EagerT, CatalogDiff]:
        """Return the same model with the item attributes in `source`, and the count of its live items."""


class VerificationProtocol(Protocol[ModelT_contra, EagerT_contra]):
    """Generates requests for `verify`, and compares a bundle's responses with eager's."""

    @property
    def default_batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes that `verify` times without `--batch`."""

    def get_config(self, model: ModelT_contra) -> Json:
        """Return the model's configuration, as a manifest stores it."""

    def generate_requests(self, model: ModelT_contra, count: int) -> list[Json]:
        """Return up to `count` seeded requests of typical size, generated from the model's tables."""

    def generate_shared_requests(self, model: ModelT_contra, other_model: ModelT_contra, count: int) -> list[Json]:
        """Return such requests for timing the bundle `model` beside `other_model`: eager, or a later bundle."""

    def plan_parity(self, model: ModelT_contra, eager: EagerT_contra) -> ParityPlan:
        """Return the edge cases, and cases that reach every token, output head and expert."""

    def predict_case(self, model: ModelT_contra, case: ParityCase) -> list[Json]:
        """Return the model's responses to `case`."""

    def compare_responses(self, actual: list[Json], expected: list[Json]) -> ParityResult:
        """Compare the responses of two runs that made the same routing and beam selections."""

    def compare_case(
        self, model: ModelT_contra, eager: EagerT_contra, case: ParityCase, tolerance: Tolerance
    ) -> ParityResult:
        """Run `case` on both models and compare the responses. Near-ties may resolve differently."""

    def get_intermediate_outputs(
        self, model: ModelT_contra, eager: EagerT_contra, case: ParityCase, row: int
    ) -> IntermediateOutputs:
        """Return both models' intermediate values for request `row` of `case`, to locate a parity failure."""

    def diff_tables(self, model: ModelT_contra, eager: EagerT_contra) -> list[str]:
        """Return a message for each table that differs between the models. Requests cannot reach every row."""


class EvaluationProtocol(Protocol[ModelT_contra, EvalSetT]):
    """Measures quality on held-out data, and lays out the metrics. Only the family reads a `metrics` dictionary."""

    def list_data_files(self, source: DataSource) -> list[Path]:
        """Return every file or directory that `load_eval_set` reads for `source`."""

    def load_eval_set(
        self, source: DataSource, model: ModelT_contra, split: Split = "test", max_requests: int | None = None
    ) -> EvalSetT:
        """Read one split of `source`. If it has over `max_requests` requests, return a seeded sample."""

    def truncate_histories(
        self, model: ModelT_contra, eval_set: EvalSetT, max_history: int | None
    ) -> tuple[EvalSetT, int]:
        """Keep each history's newest events: `max_history`, or the model's limit if lower. Also return that length."""

    def evaluate_model(self, model: ModelT_contra, eval_set: EvalSetT, exclude_seen: bool = False) -> Json:
        """Return the metrics of `model` and of the trivial baseline."""

    def evaluate_boosted_trees(self, eval_set: EvalSetT) -> Json:
        """Train boosted trees on the data of `eval_set`, and return their metrics as entries for `evaluate_model`'s."""

    def evaluate_against_trivial_baseline(
        self, model: ModelT_contra, eval_set: EvalSetT
    ) -> tuple[Json, list[GateCheck]]:
        """Return the metrics of `evaluate_model`, and the gates on beating the trivial baseline."""

    def check_quality(
        self, model: ModelT_contra, eager: ModelT_contra, eval_set: EvalSetT, exclude_seen: bool
    ) -> tuple[Json, list[GateCheck]]:
        """Return the metrics of a bundle, its checkpoint and the trivial baseline, and the quality gates."""

    def compare_with_baseline(
        self,
        model: ModelT_contra,
        eval_set: EvalSetT,
        baseline: ModelT_contra,
        source: DataSource,
        max_requests: int,
        exclude_seen: bool,
    ) -> list[MetricDelta]:
        """Evaluate two bundles on the same requests. `eval_set` was loaded from `source` with `max_requests`."""

    def tabulate_evaluation(self, metrics: Json) -> list[Block]:
        """Return the tables and notes for a result of `evaluate_model`. `run` prints each table after the first."""

    def tabulate_comparison(self, metrics: Json) -> list[Block]:
        """Return the table and notes for the metrics of several models, such as those of `check_quality`."""

    def summarize_metrics(self, metrics: Json) -> MetricSummary:
        """Return the headline metrics of each baseline, and of the "model" or the "bundle" that was measured."""


class TrainingProtocol(Protocol):
    """Trains a model from a preset."""

    def list_presets(self) -> dict[str, Path]:
        """Return the built-in presets that `train` accepts, by name."""

    def create_job(
        self, preset: str, source: DataSource, catalog: CatalogSource | None, max_history: int | None
    ) -> TrainingJob:
        """Return the job that trains `preset`, a built-in name or a TOML file's path, on `source`.

        The `origin` that the job writes must include "validation". See `TrainingJob.evaluate_model`.
        """


@dataclass(frozen=True)
class Importer:
    """One kind of external model that `import` converts."""

    description: str  # for messages, such as "a ranker"
    convert: Callable[..., None]  # (file, output, *, options named as the command's)
    selector: str  # the option that selects this importer
    refinements: tuple[str, ...] = ()  # any one of these selects it over another importer with the same selector

    @property
    def option_names(self) -> set[str]:
        """The options of `import` that this importer accepts: the names of `convert`'s keyword-only parameters."""
        parameters = inspect.signature(self.convert).parameters.values()
        return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


class ImportProtocol(Protocol[EagerT_contra]):
    """Converts models that other code trained."""

    @property
    def importers(self) -> Sequence[Importer]: ...

    def compare_with_expected(self, eager: EagerT_contra, request: Json, items: object, scores: object) -> ParityResult:
        """Compare eager's response to `request` with the unvalidated `items` and `scores` from `--expected`."""


class FactoryProtocol(Protocol):
    """Builds a model by calling the user's code, for a family that stores no checkpoints and has no catalog."""

    def open_factory(self, name: Path) -> Checkpoint | None:
        """Import and call the factory `name`, or return None if `name` does not have the form of a factory's name.

        The result exists only in memory, and its `path` is `name`. This runs arbitrary code, so `name` must come from
        the user, and never from a manifest.
        """


class UnsupportedProtocol:
    """Stands for a protocol that a family does not implement. It is falsy, and each member raises InputError."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(self.message)


def require_protocol(protocol: object) -> None:
    """Raise InputError if `protocol` is an `UnsupportedProtocol`. Call this before slow work, to fail early."""
    if isinstance(protocol, UnsupportedProtocol):
        raise InputError(protocol.message)


@dataclass(frozen=True)
class Family(Generic[ModelT, EagerT, EvalSetT]):
    """One implementation of each protocol. `runtime.registry` lists the families.

    Each of `evaluation`, `training` and `importing` may be an `UnsupportedProtocol`.
    """

    name: str  # the "family" of its manifests and presets
    serving: ServingProtocol[ModelT, EagerT]
    export: ExportProtocol[EagerT]
    verification: VerificationProtocol[ModelT, EagerT]
    evaluation: EvaluationProtocol[ModelT, EvalSetT]
    training: TrainingProtocol
    importing: ImportProtocol[EagerT]
    factory: FactoryProtocol | None = None
