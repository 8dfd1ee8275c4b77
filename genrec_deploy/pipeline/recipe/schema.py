"""The schema of a recipe file, with one class for each TOML table. docs/recipes.md describes the keys.

Paths are relative to the recipe's directory, or for a built-in recipe to the working directory.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.schema import Json, StrictModel
from genrec_deploy.data.io.documents import validate_encoding
from genrec_deploy.runtime.registry import FAMILIES, get_family
from genrec_deploy.training.config import RunOptions

TEACHER_NAME = "teacher"
RESERVED_NAMES = ("data", "releases", "triton")  # subdirectories of a run or of a release

SourceKind = Literal["checkpoint", "import", "language_model", "training", "init"]
SOURCE_DESCRIPTIONS: dict[SourceKind, str] = {  # for error messages
    "checkpoint": "an existing checkpoint",
    "import": "an imported model",
    "language_model": "an imported language model",
    "training": "a trained model",
    "init": "a randomly initialized model",
}
# The keys that every kind of model table allows, by source kind.
COMMON_ALLOWED_KEYS: dict[SourceKind, set[str]] = {
    "checkpoint": {"checkpoint"},
    "import": {"file", "expected"},
    "language_model": {"file", "expected"},
    "training": {"epochs", "minutes", "device"},
}


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple | None) else [value]


def _validate_encoding_key(encoding: str) -> str:
    try:
        return validate_encoding(encoding)
    except InputError as error:  # a validation message names no option, and has no final period
        raise ValueError(str(error).removeprefix("--encoding ").removesuffix(".")) from None


def _get_limit_names(family_name: str) -> set[str]:
    return set(get_family(family_name).serving.resolve_limits({}))


DirectoryName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")]
Encoding = Annotated[str, AfterValidator(_validate_encoding_key)]
ACCEPT_SINGLE_VALUE = BeforeValidator(_wrap_in_list)  # a list-valued key also accepts one value or one table


class GenerateTable(StrictModel):
    """The size of a synthetic data set."""

    users: int = Field(ge=10, le=10_000_000)
    items: int = Field(ge=10, le=10_000_000)


class DataTable(StrictModel):
    """`[data]`: the interaction log and the catalog of the retrieval models."""

    generate: GenerateTable | None = None
    log: Path | None = None
    catalog: Path | None = None
    columns: dict[str, str] = {}
    time_format: str | None = None
    split_at: str | None = None
    encoding: Encoding | None = None
    first_id: int | None = None

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if (self.log is None) == (self.generate is None) or (self.generate and self.catalog):
            raise ValueError("set either log and catalog, or generate")
        if self.generate and self.encoding:
            raise ValueError("generate writes its own files, so remove encoding")
        return self


class TokenizeTable(StrictModel):
    """`[tokenize]`: the options of the `tokenize` command."""

    file: Path
    start_from: Path | None = Field(None, alias="from")
    replace_items: bool = False
    method: Literal["rq-kmeans", "rq-vae"] = "rq-kmeans"
    digits: int = Field(3, ge=1, le=15)  # the number of quantizer levels
    codebook_size: int | None = Field(None, ge=2, le=65_536)
    text: Annotated[tuple[str, ...], ACCEPT_SINGLE_VALUE] = ()
    text_model: str | None = None
    ids: Path | None = None
    first_id: int | None = None
    columns: dict[str, str] = {}
    encoding: Encoding | None = None
    device: Device = "cpu"

    @model_validator(mode="after")
    def _validate_fitting_keys(self) -> Self:
        fitting_keys = self.model_fields_set & {"method", "digits", "codebook_size"}
        if self.start_from and fitting_keys:
            raise ValueError(f"`from` determines the method and the sizes, so remove {', '.join(sorted(fitting_keys))}")
        return self


class ModelTable(StrictModel):
    """A model that is trained, imported from a `file`, or copied from a `checkpoint`."""

    family: ClassVar[str] = "retrieval"
    allowed_keys: ClassVar[dict[SourceKind, set[str]]] = {}  # in addition to COMMON_ALLOWED_KEYS

    name: DirectoryName
    checkpoint: Path | None = None
    file: Path | None = None
    expected: Path | None = None
    epochs: PositiveInt | None = None
    minutes: PositiveFloat | None = None  # the time budget for training
    device: Device = "cpu"

    @property
    def source_kind(self) -> SourceKind:
        """Where the model's weights come from."""
        if self.checkpoint:
            return "checkpoint"
        return "import" if self.file else "training"

    def build_run_options(self, seed: int, init_checkpoint: Path | None) -> RunOptions:
        """Return the options of a training run, which warm-starts if `init_checkpoint` is set."""
        return RunOptions(self.device, seed, self.epochs, self.minutes, init_checkpoint)

    @model_validator(mode="after")
    def _validate_allowed_keys(self) -> Self:
        allowed_keys = {"name", "impressions", "generate"}
        allowed_keys |= COMMON_ALLOWED_KEYS.get(self.source_kind, set())
        allowed_keys |= self.allowed_keys.get(self.source_kind, set())
        invalid_keys = self.model_fields_set - allowed_keys
        if invalid_keys:
            raise ValueError(f"{min(invalid_keys)} does not apply to {SOURCE_DESCRIPTIONS[self.source_kind]}")
        return self


class TeacherTable(ModelTable):
    """`[teacher]`: an autoregressive retrieval model."""

    allowed_keys = {
        "training": {"preset", "max_history"},
        "import": {"layout", "codebook_size", "users", "max_history"},
        "language_model": {"prompt", "separator", "code_names", "item_end", "max_history"},
    }

    name: Literal["teacher"] = "teacher"
    preset: str | None = None
    max_history: PositiveInt | None = None
    layout: str | None = None
    codebook_size: Annotated[tuple[PositiveInt, ...], ACCEPT_SINGLE_VALUE] | None = None
    users: Path | None = None
    prompt: str | None = None
    separator: str | None = None
    code_names: str | None = None
    item_end: str | None = None

    @property
    def source_kind(self) -> SourceKind:
        return "language_model" if self.file and self.prompt else super().source_kind

    @model_validator(mode="after")
    def _validate_has_source(self) -> Self:
        if not (self.preset or self.file or self.checkpoint):
            raise ValueError("set a preset to train, a file to import, or a checkpoint")
        return self


class StudentTable(ModelTable):
    """`[student]`: a model that is distilled from the teacher."""

    allowed_keys = {
        "training": {"preset", "floor", "sample"},
        "import": {"encoder"},
    }

    name: DirectoryName = "student"
    preset: str = "sid-mlp"
    floor: float | None = Field(None, ge=0)
    sample: PositiveInt | None = None
    encoder: Path | None = None


class RankerTable(ModelTable):
    """`[ranker]`: a ranking model and its impression data."""

    family = "ranking"
    allowed_keys = {
        "training": {"preset", "max_history"},
        "import": {"preset", "max_history", "features"},
        "init": {"preset", "max_history", "init"},
    }

    name: DirectoryName = "ranker"
    preset: str = "sort-small"
    max_history: PositiveInt | None = None
    features: Path | None = None
    init: bool = False  # random weights, with no data
    impressions: Path | None = None
    generate: GenerateTable | None = None

    @property
    def source_kind(self) -> SourceKind:
        return "init" if self.init else super().source_kind

    @model_validator(mode="after")
    def _validate_data_source(self) -> Self:
        if self.init and (self.impressions or self.generate):
            raise ValueError("init = true uses no data, so remove impressions and generate")
        if not self.init and bool(self.impressions) == bool(self.generate):
            raise ValueError("set either impressions or generate")
        return self


class ExportTable(StrictModel):
    """`[[export]]`: one bundle of each selected model."""

    target: str
    models: Annotated[tuple[str, ...], ACCEPT_SINGLE_VALUE] = ()  # default: every student and ranker
    device: Device | None = None
    precision: Precision = "fp32"
    no_plugins: bool = False
    beam: int | None = None
    max_batch: int | None = None
    max_candidates: int | None = None
    table_precision: str | None = None

    def format_base_name(self, model: ModelTable) -> str:
        """Return the bundle's name without any limit suffix, such as "student-tensorrt-fp16"."""
        precision = None if self.precision == "fp32" else self.precision
        return "-".join(filter(None, [model.name, self.target, self.device, precision]))

    def get_limits(self, model: ModelTable) -> Json:
        """Return the serving limits that this table sets and that apply to the family of `model`."""
        return self.model_dump(include=_get_limit_names(model.family), exclude_none=True)


class CatalogTable(StrictModel):
    """`[[catalog]]`: a catalog update of one bundle."""

    name: DirectoryName  # default: the last component of `bundle`
    bundle: Path  # a path, or the name of a bundle that the recipe exports
    file: Path | None = None  # default: the catalog that [tokenize] writes
    attributes: Path | None = None
    data: Path | None = None  # for `verify`; a retrieval bundle defaults to [data]
    columns: dict[str, str] = {}
    encoding: Encoding | None = None
    first_id: int | None = None
    allow_new_codes: bool = False
    allow_withdrawal: bool = False

    @model_validator(mode="before")
    @classmethod
    def _set_default_name(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        default_name = Path(str(values.get("bundle", "bundle"))).name
        return {"name": default_name} | values


class VerifyTable(StrictModel):
    """`[verify]`: the options of the `verify` command."""

    batches: Annotated[tuple[PositiveInt, ...], ACCEPT_SINGLE_VALUE] | None = Field(None, min_length=1)
    seconds: PositiveFloat | None = None  # the timing duration for each model and batch size
    concurrency: Annotated[tuple[PositiveInt, ...], ACCEPT_SINGLE_VALUE] | None = None
    min_speedup: PositiveFloat | None = None
    max_p99_ms: PositiveFloat | None = None
    max_slowdown: PositiveFloat | None = None
    max_quality_loss: PositiveFloat | None = None
    exclude_seen: bool = False  # retrieval only
    threads: int | None = Field(None, ge=1, le=1024)
    baseline: bool = True  # compare each bundle with the bundle of the same name in the current release


class ReleaseTable(StrictModel):
    """`[release]`: where and how the bundles are released."""

    folder: Path | None = None  # the release directory; default: `releases` in the run's output directory
    keep: int = Field(3, ge=2)
    package: bool = False
    waive_quality: bool = False  # release a bundle that has no data, and no quality verdict to carry


class Recipe(StrictModel):
    """A recipe file."""

    seed: int = Field(0, ge=0, lt=2**32)
    go_on: bool = False  # if only the data changed, warm-start from the previous run's weights and semantic IDs
    data: DataTable | None = None
    tokenize: TokenizeTable | None = None
    teacher: TeacherTable | None = None
    student: Annotated[list[StudentTable], ACCEPT_SINGLE_VALUE] | None = None  # see `students` for the default
    ranker: Annotated[list[RankerTable], ACCEPT_SINGLE_VALUE] = []
    export: Annotated[list[ExportTable], ACCEPT_SINGLE_VALUE] = []
    catalog: Annotated[list[CatalogTable], ACCEPT_SINGLE_VALUE] = []
    verify: VerifyTable = VerifyTable()
    release: ReleaseTable = ReleaseTable()

    @property
    def students(self) -> list[StudentTable]:
        """The student tables. Without the `student` key, a teacher has one student with default settings."""
        if self.student is not None:
            return self.student
        return [StudentTable()] if self.teacher else []

    @property
    def models(self) -> list[ModelTable]:
        """The teacher, the students and the rankers, in that order."""
        teachers = [self.teacher] if self.teacher else []
        return [*teachers, *self.students, *self.ranker]

    @property
    def model_exports(self) -> list[tuple[ModelTable, ExportTable]]:
        """The model and the export table of each bundle that the recipe exports."""
        return [
            (model, export)
            for model in self.models
            for export in self.export
            if model in self.select_exported_models(export)
        ]

    @property
    def exported_bundle_names(self) -> list[str]:
        return [self.format_bundle_name(model, export) for model, export in self.model_exports]

    @property
    def uses_generated_data(self) -> bool:
        return bool(self.data and self.data.generate) or any(ranker.generate for ranker in self.ranker)

    def select_exported_models(self, export: ExportTable) -> list[ModelTable]:
        """Return the models that `export` names. By default, return all models except a teacher that has students."""
        if export.models:
            return [model for model in self.models if model.name in export.models]
        return [model for model in self.models if model is not self.teacher or not self.students]

    def format_bundle_name(self, model: ModelTable, export: ExportTable) -> str:
        """Return a name such as "student-onnx". Exports whose names would collide append the limits that differ."""
        base_name = export.format_base_name(model)
        colliding_exports = [
            other_export
            for other_model, other_export in self.model_exports
            if other_export.format_base_name(other_model) == base_name
        ]
        suffixes = [
            f"{limit_name.replace('_', '-')}{'-' if isinstance(value, str) else ''}{value}"
            for limit_name, value in export.get_limits(model).items()
            if any(getattr(other_export, limit_name) != value for other_export in colliding_exports)
        ]
        return "-".join([base_name, *suffixes])

    @model_validator(mode="after")
    def _validate_required_tables(self) -> Self:
        if not (self.models or self.catalog or self.tokenize):
            raise ValueError("add a [teacher], [student], [ranker], [[catalog]] or [tokenize] table")
        if not self.teacher and not all(student.checkpoint for student in self.students):
            raise ValueError("a student needs a [teacher], unless it is a checkpoint")
        retrieval_models = [model for model in self.models if model.family == "retrieval"]
        if not self.data and any(model.source_kind == "training" for model in retrieval_models):
            raise ValueError("training a teacher or a student needs [data]")
        if not self.tokenize and not all(update.file or update.attributes for update in self.catalog):
            raise ValueError("a [[catalog]] needs a file, or a [tokenize] table that writes one, or attributes")
        if self.data and not (retrieval_models or self.catalog):
            raise ValueError("[data] is unused without a [teacher], [student] or [[catalog]] table")
        return self

    @model_validator(mode="after")
    def _validate_catalog_source(self) -> Self:
        has_catalog_file = bool(self.data and self.data.catalog)
        has_generated_catalog = bool(self.data and self.data.generate)
        source_count = sum([has_catalog_file, has_generated_catalog, bool(self.tokenize)])
        needs_catalog = bool(self.teacher and not self.teacher.checkpoint)
        if source_count > 1 or (needs_catalog and source_count == 0):
            raise ValueError("in [data], set either log and catalog, or generate; or set log, and add [tokenize]")
        if has_catalog_file and not needs_catalog:
            raise ValueError(
                "a checkpoint contains its catalog, so remove catalog from [data]. Use [[catalog]] to update a bundle"
            )
        trains_on_catalog_file = has_catalog_file and self.teacher and self.teacher.source_kind == "training"
        if self.data and self.data.first_id is not None and not trains_on_catalog_file:
            raise ValueError(
                "first_id in [data] is for the catalog of a teacher that the recipe trains. "
                "An imported teacher's layout sets first_item"
            )
        return self

    @model_validator(mode="after")
    def _validate_exports(self) -> Self:
        all_limit_names = {name for family_name in FAMILIES for name in _get_limit_names(family_name)}
        for export in self.export:
            models = self.select_exported_models(export)
            unknown_models = set(export.models) - {model.name for model in models}
            if unknown_models:
                raise ValueError(f'an export names the model "{min(unknown_models)}", which the recipe does not define')
            if not models:
                raise ValueError("an export has no model")
            applicable_limits = {name for model in models for name in _get_limit_names(model.family)}
            unused_limits = (export.model_fields_set & all_limit_names) - applicable_limits
            if unused_limits:
                raise ValueError(f"an export sets {min(unused_limits)}, which applies to none of its models")
        return self

    @model_validator(mode="after")
    def _validate_output_names(self) -> Self:
        """Check that no two outputs have the same directory name, even on a case-insensitive file system."""
        exported_names = self.exported_bundle_names
        external_updates = [update for update in self.catalog if str(update.bundle) not in exported_names]
        export_updates = [update for update in self.catalog if str(update.bundle) in exported_names]
        if any(update.name != str(update.bundle) or update.data for update in export_updates):
            raise ValueError(
                "a [[catalog]] that updates one of the recipe's exports uses that export's name and data, "
                "so remove name and data"
            )

        names = [*RESERVED_NAMES, *(model.name for model in self.models), *exported_names]
        for update in external_updates:
            names += [update.name, f"{update.name}-checkpoint"]
        names += [f"{update.bundle}-exported" for update in export_updates]
        name, count = Counter(name.lower() for name in names).most_common(1)[0]
        if count > 1:
            raise ValueError(
                f'two outputs are named "{name}". Rename a model, or change an export\'s precision or limits'
            )
        return self
