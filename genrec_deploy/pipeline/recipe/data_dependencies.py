"""The data sets that steps depend on: their files, their read settings, and their validation."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from genrec_deploy.core.family import CatalogSource
from genrec_deploy.core.logging import suppress_logging
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.sequences import read_sequences
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.columns import select_log_columns
from genrec_deploy.pipeline.recipe.digest import extend_key
from genrec_deploy.pipeline.recipe.schema import DataTable
from genrec_deploy.pipeline.recipe.steps.base import RunContext
from genrec_deploy.retrieval.catalog.reader import read_catalog
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.data.splits import LEAVE_LAST_OUT, find_catalog_rows
from genrec_deploy.retrieval.importers.layout import read_layout

CUTOFF_TIME_PLACEHOLDER = "a moment"  # part of stored digests, so its spelling must not change


class LogKey(NamedTuple):
    """The settings with which an interaction log is read."""

    columns: dict[str, str]
    time_format: str | None
    split_at: str | None


class DataDependency:
    """A data set with no read settings and no validation, such as generated impressions.

    Attributes:
        files: The files or directories whose contents are part of a dependent step's key.
        cache_key: The read settings, which are part of that key too.
    """

    def __init__(self, source: DataSource, files: list[Path]) -> None:
        self.source = source
        self.files = files
        self.cache_key: object = None

    @property
    def warm_start_key(self) -> object:
        """The read settings that must be unchanged for a model to warm-start."""
        return self.cache_key

    def check(self) -> None:
        """Raise an error if the data is invalid."""


class FileDependency(DataDependency):
    """A file that is read with default settings, apart from its encoding. Only its existence is checked."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(DataSource(path, encoding=encoding), [path])

    def check(self) -> None:
        self.source.path.stat()


class LogDependency(DataDependency):
    """An interaction log that is read with the settings of `[data]`. A generated log needs no validation."""

    def __init__(self, path: Path, table: DataTable) -> None:
        columns = select_log_columns(table.columns) if table.catalog else table.columns
        super().__init__(DataSource(path, columns, table.time_format, table.split_at, encoding=table.encoding), [path])
        self._table = table
        self.cache_key = self._build_key(table.split_at)

    @property
    def warm_start_key(self) -> object:
        # A nightly run advances its cutoff time, which must not prevent a warm start.
        if self._table.split_at in (None, LEAVE_LAST_OUT):
            return self.cache_key
        return self._build_key(CUTOFF_TIME_PLACEHOLDER)

    def _build_key(self, split_at: str | None) -> object:
        table = self._table
        key = LogKey(table.columns, table.time_format, split_at)
        return extend_key(key, encoding=table.encoding, first_id=table.first_id)


class UserLogDependency(LogDependency):
    """The user's interaction log, which is validated against every catalog that exists before the run."""

    def __init__(self, context: RunContext, path: Path, table: DataTable, catalog: CatalogSource | None) -> None:
        super().__init__(path, table)
        self._context = context
        self._catalog = catalog if table.catalog else None  # [tokenize] has not written its catalog yet
        self._is_checked = False

    def check(self) -> None:
        if not self._is_checked:  # several steps depend on the same log
            with suppress_logging():
                self._check_log()
            self._is_checked = True

    def _check_log(self) -> None:
        source = self.source
        if source.split_at == LEAVE_LAST_OUT:
            sequences = read_sequences(dataclasses.replace(source, split_at=None))
        else:
            sequences = read_sequences(source)

        teacher = self._context.recipe.teacher
        if self._catalog and teacher:
            first_item = self._catalog.first_id
            if teacher.layout:
                first_item = read_layout(self._context.resolve_config_name(teacher.layout)).first_item
            allows_short_ids = teacher.source_kind == "training" or teacher.item_end is not None
            catalog = read_catalog(
                self._catalog.path,
                first_item,
                self._catalog.columns,
                self._catalog.encoding,
                short_ids="pad" if allows_short_ids else "reject",
            )
            find_catalog_rows(catalog, sequences, source)
        for model in self._context.recipe.models:
            if model.checkpoint and model.family == "retrieval":
                find_catalog_rows(Catalog.load(self._context.resolve_path(model.checkpoint)), sequences, source)


class ImpressionsDependency(DataDependency):
    """The user's impression tables, as the TOML file at `spec_path` describes them."""

    cache_key: dict[str, object]

    def __init__(self, spec_path: Path) -> None:
        """Read the TOML file, but not its tables. Raise InputError if it is invalid."""
        source = DataSource(spec_path)
        self._spec = read_impression_spec(source)
        super().__init__(source, self._spec.list_files())
        # The tables count by their contents, not by their paths.
        self.cache_key = self._spec.model_dump(
            exclude={"train": True, "test": True, "log": True, "users": {"file"}, "items": {"file"}}
        )

    @property
    def warm_start_key(self) -> object:
        # A nightly run advances its cutoff time, which must not prevent a warm start.
        return {key: value for key, value in self.cache_key.items() if key != "split_at"}

    def check(self) -> None:
        with suppress_logging():
            read_impressions(self._spec, with_test=True)
