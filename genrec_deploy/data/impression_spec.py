"""The schema and the reader of the TOML file that describes a ranker's impression tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from genrec_deploy.artifacts.config_files import read_toml
from genrec_deploy.core.errors import InputError, suggest_choices
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.data.io.column_roles import normalize_column_name
from genrec_deploy.data.source import DataSource

RESERVED_REQUEST_KEYS = ("item", "time")
# Stored recipe digests were computed without these keys, so each is serialized only if it is set.
OPTIONAL_KEYS = ("encoding", "log", "split_at", "label_rules", "multi_valued", "vectors")


def _validate_path_text(value: object) -> object:
    """Reject the empty string, which `Path` would convert to the current directory."""
    if value == "":
        raise ValueError("the path is empty")
    return value


def _convert_time_to_text(value: object) -> object:
    """Accept a TOML date or number where `--split-at` takes text."""
    return str(value) if isinstance(value, date | int | float) else value


TablePath = Annotated[Path, BeforeValidator(_validate_path_text)]
RuleValues = Annotated[
    list[bool | int | float | str],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
]


class LabelRule(StrictModel):
    """Derives a label from a column of the log. It is 1 if the value is within the bounds, or is one of `equals`."""

    column: str
    min: float | None = None
    max: float | None = None
    equals: RuleValues | None = None

    @model_validator(mode="after")
    def _validate_condition(self) -> Self:
        has_bound = self.min is not None or self.max is not None
        if has_bound == (self.equals is not None):
            raise ValueError("give either equals, or one or both of min and max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min is {self.min:g}, which exceeds max ({self.max:g})")
        return self


class SideTable(StrictModel):
    """A table with one row of features per user or per item."""

    file: TablePath
    key: str | None = None  # the ID column; by default it has the same name as in the log
    features: list[str] = []


class ImpressionSpec(StrictModel):
    """The files of an impression log, and the role of each column.

    Attributes:
        train: The table of training impressions.
        test: The table of test impressions.
        log: One table of all impressions, in place of `train` and `test`.
        split_at: The time of the last training impression in `log`, as `--split-at` takes it.
        user: The user ID column.
        item: The item ID column.
        time: The timestamp column.
        request: A user's rows that are equal in these columns form one request. The default is the time column.
        labels: The binary label columns and the names of `label_rules`. A rule that it omits is appended.
        label_rules: The labels that are derived from other columns.
        label_time: For a delayed label, the column with the time at which it became 1.
        features: The feature columns of the log.
        numeric: The features of any table that are numbers.
        multi_valued: The features of any table that are lists of categories, each with the separator in its text.
        vectors: The features of the side tables that are vectors. Any other feature is categorical, or a list column.
        scene: The categorical feature of the log that identifies the scene. See `scene_column` for the default.
        time_format: The strptime format of the time columns. By default it is detected.
        encoding: The text encoding of the tables. The default is UTF-8.
        users: The table of user features.
        items: The table of item features.
    """

    train: TablePath | None = None
    test: TablePath | None = None
    log: TablePath | None = None
    split_at: Annotated[str, BeforeValidator(_convert_time_to_text)] | None = None
    user: str
    item: str
    time: str
    request: list[str] | None = None
    labels: list[str] = Field(min_length=1)
    label_rules: dict[str, LabelRule] = {}
    label_time: dict[str, str] = {}
    features: list[str] = []
    numeric: list[str] = []
    multi_valued: dict[str, Annotated[str, Field(min_length=1)]] = {}
    vectors: list[str] = []
    scene: str | None = None
    time_format: str | None = None
    encoding: str | None = None
    users: SideTable | None = None
    items: SideTable | None = None

    @model_validator(mode="before")
    @classmethod
    def _append_derived_labels(cls, values: Any) -> Any:
        labels = values.get("labels", [])
        rules = values.get("label_rules")
        if isinstance(labels, list) and isinstance(rules, dict):
            return values | {"labels": labels + [name for name in rules if name not in labels]}
        return values

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        if self.log and (self.train or self.test):
            raise ValueError("give either log and split_at, or train and test")
        if not self.log and not (self.train and self.test):
            missing_key = "test" if self.train else "train"
            raise ValueError(f"{missing_key} is missing. Give train and test, or else log and split_at")
        if self.log and not self.split_at:
            raise ValueError("log needs a split_at. Give the end of the training period, such as 2024-03-01")
        if self.split_at and not self.log:
            raise ValueError("split_at applies to log. Remove it, or give log in place of train and test")
        return self

    @model_validator(mode="after")
    def _validate_feature_types(self) -> Self:
        """Check that each declared type is the only one of a feature, and is possible for it."""
        side_features = [name for side_table in self._side_tables for name in side_table.features]
        for name in self.vectors:
            if name not in side_features:
                raise ValueError(f'vectors names "{name}". List it in the features of [items] or [users] too')
        _check_references("multi_valued", self.multi_valued, self.features + side_features)
        for name, count in Counter([*set(self.numeric), *self.multi_valued, *set(self.vectors)]).items():
            if count > 1:
                raise ValueError(f'"{name}" is in more than one of numeric, multi_valued and vectors')
        for name in self.outcome_features:
            if name in self.multi_valued:
                raise ValueError(f'"{name}" is multi-valued, so a label rule cannot read it')
            if any(label in self.label_time for label in self._list_derived_labels(name)):
                raise ValueError(
                    f'"{name}" determines a delayed label, so a history would show it too early. '
                    "Remove it from features"
                )
        return self

    @model_validator(mode="after")
    def _validate_column_roles(self) -> Self:
        """Check that each label and feature has one role, and that the keys which refer to them name existing ones."""
        all_features = self.features + [name for side_table in self._side_tables for name in side_table.features]
        id_and_time_columns = {self.user, self.item, self.time, *self.label_time.values()}
        role_counts = Counter([*self.labels, *all_features, *id_and_time_columns])
        for name in self.labels + all_features:
            if role_counts[name] > 1:
                raise ValueError(f'"{name}" has two roles. A label or a feature cannot have another role')
            if name in RESERVED_REQUEST_KEYS:
                raise ValueError(f'requests use the name "{name}", so no label or feature can. Rename the column')

        _check_references("numeric", self.numeric, all_features)
        _check_references("label_time", self.label_time, self.labels)
        if self.scene:
            _check_references("scene", [self.scene], self._categorical_log_features)
        return self

    @model_serializer(mode="wrap")
    def _omit_unset_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value or key not in OPTIONAL_KEYS}

    def _list_derived_labels(self, column: str) -> list[str]:
        """Return the labels whose rule reads `column`."""
        name = normalize_column_name(column)
        return [label for label, rule in self.label_rules.items() if normalize_column_name(rule.column) == name]

    @property
    def outcome_features(self) -> list[str]:
        """The features of the log that labels are derived from. Only history events have them."""
        return [name for name in self.features if self._list_derived_labels(name)]

    @property
    def context_features(self) -> list[str]:
        """The other features of the log, which candidates have too."""
        return [name for name in self.features if not self._list_derived_labels(name)]

    @property
    def label_columns(self) -> list[str]:
        """The columns of the log that the labels and their times are read from."""
        sources = [self.label_rules[label].column if label in self.label_rules else label for label in self.labels]
        return [*sources, *self.label_time.values()]

    @property
    def extra_request_columns(self) -> list[str]:
        """The columns that identify a request, other than the user and the time."""
        return [name for name in self.request or [] if name not in (self.user, self.time)]

    @property
    def training_file(self) -> Path:
        """The table that has the training impressions."""
        path = self.log or self.train
        assert path
        return path

    @property
    def _side_tables(self) -> list[SideTable]:
        return [side_table for side_table in (self.users, self.items) if side_table]

    @property
    def _categorical_log_features(self) -> list[str]:
        return [name for name in self.context_features if name not in (*self.numeric, *self.multi_valued)]

    @property
    def scene_column(self) -> str | None:
        """The column that `scene` names, or else the first categorical feature of the log, if there is one."""
        return self.scene or next(iter(self._categorical_log_features), None)

    def list_files(self) -> list[Path]:
        """Return the paths of the impression tables, and of any side tables."""
        return [
            *filter(None, [self.train, self.test, self.log]),
            *(side_table.file for side_table in self._side_tables),
        ]


def _check_references(key: str, names: Iterable[str], allowed_names: Sequence[str]) -> None:
    """Raise ValueError if one of `names`, the value of the TOML key `key`, is not in `allowed_names`."""
    for name in names:
        if name not in allowed_names:
            # Like the other validation messages, this one has no final period.
            raise ValueError(f'{key} cannot name "{name}". {suggest_choices(name, allowed_names)}'.rstrip("."))


def read_impression_spec(source: DataSource) -> ImpressionSpec:
    """Read the TOML file at `source.path`, and resolve its paths relative to its directory.

    `source.time_format` and `source.encoding` override the file's keys of the same names.

    Raises:
        InputError: If the TOML file is missing or invalid, or `source` has an option that the file replaces.
        FileNotFoundError: If a table that it names does not exist.
    """
    path = source.path
    if path.suffix.lower() != ".toml":
        raise InputError(f"{path} is not a TOML file. A ranker's --data is the TOML file that describes your tables.")
    if source.columns:
        raise InputError(f"{path} names its own columns. Leave out --column.")
    if source.split_at:
        raise InputError(f"{path} names its own train and test files, or its own split_at. Leave out --split-at.")
    if not path.exists():
        keys = "train, test, user, item, time and labels"
        raise InputError(f"{path} does not exist. It describes your tables, with the keys {keys}: see docs/data.md.")
    spec = read_toml(ImpressionSpec, path)

    files = {"train": spec.train, "test": spec.test, "log": spec.log}
    paths = {key: _resolve_existing_path(path.parent, file) for key, file in files.items() if file}
    if not spec.log and paths["train"].samefile(paths["test"]):
        raise InputError(f"{path}: train and test are the same file. Give it as log, with a split_at.")
    updates: dict[str, object] = {
        **paths,
        "time_format": source.time_format or spec.time_format,
        "encoding": source.encoding or spec.encoding,
    }
    for key, side_table in (("users", spec.users), ("items", spec.items)):
        if side_table:
            updates[key] = side_table.model_copy(update={"file": _resolve_existing_path(path.parent, side_table.file)})
    return spec.model_copy(update=updates)


def _resolve_existing_path(base_directory: Path, path: Path) -> Path:
    resolved_path = base_directory / path
    resolved_path.stat()  # raises the standard error for a missing file
    return resolved_path
