"""The steps that produce data: synthetic logs, and catalogs of semantic IDs."""

from pathlib import Path
from typing import NamedTuple

from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core import devices
from genrec_deploy.core.schema import Json
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.recipe.schema import GenerateTable, TokenizeTable
from genrec_deploy.pipeline.recipe.steps.base import RunContext, Step
from genrec_deploy.ranking.data.synthetic_data import write_synthetic_impressions
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from genrec_deploy.retrieval.tokenizers import storage, tokenize
from genrec_deploy.training.config import RunOptions


class GenerateKey(NamedTuple):
    """The settings of a synthetic data set."""

    size: GenerateTable
    seed: int


class GenerateLogStep(Step):
    """Writes a synthetic interaction log and its catalog."""

    version = 1
    run_first = True
    name = "generate the log"
    cache_key: GenerateKey

    def __init__(self, context: RunContext, size: GenerateTable) -> None:
        self.directory = context.output_directory / "data"
        self.log_path = self.directory / "log.csv"
        self.catalog_path = self.directory / "catalog.json"
        self.cache_key = GenerateKey(size, context.recipe.seed)
        self.outputs = [self.log_path, self.catalog_path]

    def run(self, can_warm_start: bool) -> None:
        size, seed = self.cache_key
        write_synthetic_log(self.directory, size.users, size.items, seed)


class GenerateImpressionsStep(Step):
    """Writes synthetic impression tables for one ranker."""

    version = 1
    run_first = True
    cache_key: GenerateKey

    def __init__(self, context: RunContext, ranker_name: str, size: GenerateTable) -> None:
        self.directory = context.output_directory / "data" / ranker_name
        self.spec_path = self.directory / "impressions.toml"
        self.name = f"generate the {ranker_name}'s impressions"
        self.cache_key = GenerateKey(size, context.recipe.seed)
        self.outputs = [self.directory]

    def run(self, can_warm_start: bool) -> None:
        size, seed = self.cache_key
        write_synthetic_impressions(self.directory, size.users, size.items, seed)


class TokenizerKey(NamedTuple):
    """The settings that determine the fitted tokenizer."""

    table: Json  # without its paths and `replace_items`
    seed: int


class TokenizeKey(NamedTuple):
    """The settings that determine the catalog."""

    tokenizer: TokenizerKey
    replace_items: bool


class TokenizeStep(Step):
    """Assigns semantic IDs to items, and writes the catalog and its tokenizer."""

    version = 1
    name = "tokenize"
    cache_key: TokenizeKey

    def __init__(self, context: RunContext, table: TokenizeTable) -> None:
        """Resolve the paths, and look for a local text model. Raise MachineError if the device is unavailable."""
        self.recipe = context.recipe
        self.device = table.device
        self.catalog_path = context.tokenized_catalog_path
        self.source = DataSource(context.resolve_path(table.file), table.columns, encoding=table.encoding)
        self.base_catalog_path = context.resolve_optional_path(table.start_from)

        ids_path = context.resolve_optional_path(table.ids)
        text_model_directory = _find_text_model_directory(context, table.text_model)
        self.options = tokenize.TokenizeOptions(
            table.method,
            table.digits,
            table.codebook_size,
            str(text_model_directory) if text_model_directory else table.text_model,
            table.text,
            ids_path,
            table.first_id,
            table.replace_items,
        )
        devices.require_device(table.device)

        tokenizer_settings = table.model_dump(exclude={"file", "ids", "start_from", "replace_items"})
        if not table.encoding:
            del tokenizer_settings["encoding"]  # stored digests lack this key
        self.cache_key = TokenizeKey(TokenizerKey(tokenizer_settings, self.recipe.seed), table.replace_items)
        base_tokenizer_path = storage.get_tokenizer_path(self.base_catalog_path) if self.base_catalog_path else None
        self.inputs = [self.source.path, ids_path, text_model_directory, self.base_catalog_path, base_tokenizer_path]
        self.outputs = [self.catalog_path, storage.get_tokenizer_path(self.catalog_path)]

    @property
    def warm_start_key(self) -> TokenizerKey:
        return self.cache_key.tokenizer

    def run(self, can_warm_start: bool) -> None:
        # The previous output is preferred to `from`, since it also has the items that earlier runs added or withdrew.
        if self.base_catalog_path:
            use_previous_output = storage.extends_catalog(self.catalog_path, self.base_catalog_path)
        else:
            use_previous_output = can_warm_start and self.recipe.go_on
        start_from = self.catalog_path if use_previous_output else self.base_catalog_path
        run_options = RunOptions(self.device, self.recipe.seed, start_from=start_from)
        tokenize.tokenize_items(self.source, ArtifactWriter(self.catalog_path, force=True), run_options, self.options)


def _find_text_model_directory(context: RunContext, text_model: str | None) -> Path | None:
    """Return the directory that `text_model` names, or None if it is unset or is the name of a model on the hub."""
    if not text_model:
        return None
    path = context.resolve_path(Path(text_model))
    return path if path.is_dir() else None
