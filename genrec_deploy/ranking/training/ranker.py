"""The training job for a SORT ranker."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import torch

from genrec_deploy.artifacts.manifest import Checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError, suggest_choices
from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.data.chunks import sum_chunks
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.checkpoint import write_model
from genrec_deploy.ranking.config import RankingConfig, RankingLimits
from genrec_deploy.ranking.data.encoded_log import EncodedLog
from genrec_deploy.ranking.data.feature_fitting import fit_tables
from genrec_deploy.ranking.data.splits import Samples, select_split
from genrec_deploy.ranking.evaluation import metrics
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.ranking.modeling.routing import record_routing
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.ranking.presets import read_ranker_preset
from genrec_deploy.ranking.training.id_dropout import IdDropout
from genrec_deploy.ranking.training.item_table import HostTableBackend, fill_item_table
from genrec_deploy.ranking.training.pretraining import ClickSplits, build_click_splits, pretrain_item_embeddings
from genrec_deploy.ranking.training.tasks import RankingTask
from genrec_deploy.ranking.training.warm_start import extend_model, extend_tables, read_init_model
from genrec_deploy.training.config import RunOptions, TrainingResult
from genrec_deploy.training.job import TrainingJob
from genrec_deploy.training.resume import Workspace, compute_digest
from genrec_deploy.training.sharded_table import ShardedTable
from genrec_deploy.training.shared_memory import build_once_per_host
from genrec_deploy.training.trainer import train_module

MAX_VALIDATION_REQUESTS = 50_000
PRETRAINING_TIME_FRACTION = 0.25  # of the time budget


class TrainingData(NamedTuple):
    """Everything that takes a pass over the entire log to compute."""

    tables: FeatureTables
    training_samples: Samples
    validation_samples: Samples
    clicks: ClickSplits | None  # None if nothing is pre-trained
    id_dropout: IdDropout
    digest: str  # of the model's inputs and targets


class RankerTrainingJob(TrainingJob):
    """Pre-trains the item embeddings if the preset asks for it, then trains SORT on an impression log's labels."""

    def __init__(self, preset_name: str, source: DataSource, max_history: int | None) -> None:
        """Read the preset and the impressions TOML file. Raise InputError if either is invalid, or they disagree."""
        self.preset_name = preset_name
        self.preset = read_ranker_preset(preset_name, max_history)
        self.spec = read_impression_spec(source)
        self.max_history = max_history
        unknown_labels = sorted(self.preset.label_weights.keys() - set(self.spec.labels))
        if unknown_labels:
            raise InputError(
                f'{preset_name}: label_weights has "{unknown_labels[0]}", which is not a label of the data. '
                f"{suggest_choices(unknown_labels[0], self.spec.labels)}"
            )

    def prepare_inputs(self, run: RunOptions, init_checkpoint: Checkpoint | None) -> None:
        self.init_model: Sort | None = None
        init_tables = None
        if init_checkpoint:
            self.init_model, init_tables = read_init_model(init_checkpoint, self.max_history)
        self.data = build_once_per_host(lambda: self._read_data(init_tables, run.start_from))
        schema = self.data.tables.schema
        if self.init_model:
            self.model = extend_model(self.init_model, schema)
        else:
            self.model = Sort(RankingConfig(sort=self.preset.model, inputs=schema), with_item_table=False)

    def _read_data(self, init_tables: FeatureTables | None, init_path: Path | None) -> TrainingData:
        log = read_impressions(self.spec, with_test=False)
        if init_tables and init_path:
            tables, running_rates = extend_tables(init_tables, init_path, log, self.preset.inputs)
        else:
            tables, running_rates = fit_tables(log, self.preset.inputs)
        sort_config = self.init_model.config.sort if self.init_model else self.preset.model
        encoded_log = EncodedLog(log, tables, sort_config.history)
        training_samples = select_split(encoded_log, "training", running_rates=running_rates)
        validation_samples = select_split(encoded_log, "validation", MAX_VALIDATION_REQUESTS)
        self._check_labels_vary(training_samples)
        _ = training_samples.history_lengths, training_samples.mean_candidate_count  # cached for every process
        return TrainingData(
            tables,
            training_samples,
            validation_samples,
            build_click_splits(training_samples, validation_samples) if self.preset.pretraining else None,
            IdDropout(training_samples, self.preset.inputs, init_tables.schema if init_tables else None),
            compute_digest(*encoded_log.cache_key_parts),
        )

    def list_resume_key_parts(self) -> tuple[object, ...]:
        return self.preset, self.model.config, self.data.digest

    def train_model(self, run: RunOptions, workspace: Workspace) -> Json:
        data = self.data
        item_table = self._build_item_table(run)
        pretraining_result = self._pretrain_embeddings(item_table, run, workspace)
        if pretraining_result and run.minutes:
            remaining_minutes = run.minutes - pretraining_result.seconds / 60
            run = dataclasses.replace(run, minutes=max(remaining_minutes, run.minutes / 2))

        model = self.model.to(run.device)
        dense_parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
        log_info(f"training {dense_parameter_count:,} dense parameters on {len(data.training_samples):,} requests")
        label_weights = torch.tensor(
            [self.preset.label_weights.get(label, 1.0) for label in self.spec.labels], device=run.device
        )
        training_task = RankingTask(
            model, item_table, data.training_samples, label_weights, run.device, data.id_dropout
        )
        validation_task = RankingTask(model, item_table, data.validation_samples, label_weights, run.device)
        checkpointer = workspace.get_checkpointer("ranker")
        result = train_module(model, training_task, validation_task, self.preset.training, run, checkpointer)
        if (items := item_table.gather_table()) is not None:
            model.items = torch.nn.Parameter(items, requires_grad=False)
        return {
            "item_column": (self.spec.items and self.spec.items.key) or self.spec.item,  # `catalog` reads this column
            "pretraining": pretraining_result.model_dump() if pretraining_result else None,
            "training": result.model_dump(),
        }

    def evaluate_model(self, run: RunOptions) -> Json:
        tables = self.data.tables.attach_embeddings(self.model.features.numpy(force=True), "fp32")
        ranker = Ranker(
            self.model.config, tables, RankingLimits(), HostTableBackend(self.model, run.device), run.device
        )
        with record_routing(self.model) as routing:
            validation_metrics = metrics.evaluate_model(ranker, self.data.validation_samples)
        expert_load = [(load / load.sum()).round(4).tolist() for load in routing.loads]
        return {"expert_load": expert_load, "validation": validation_metrics}

    def save_checkpoint(self, origin: Json, output: ArtifactWriter) -> None:
        write_model(self.model, self.data.tables, origin, output)

    def _check_labels_vary(self, samples: Samples) -> None:
        """Reject a label that has the same value in every training row."""
        rows = samples.get_candidate_rows()
        positive_counts = sum_chunks(lambda chunk: samples.encoded_log.labels[chunk].sum(0), rows)
        for label, positive_count in zip(self.spec.labels, positive_counts, strict=True):
            if positive_count in (0, len(rows)):
                hint = "Change its rule." if label in self.spec.label_rules else "Remove it from `labels`."
                raise InputError(
                    f'{self.spec.training_file}: "{label}" is {min(positive_count, 1)} in every training row. {hint}'
                )

    def _build_item_table(self, run: RunOptions) -> ShardedTable:
        """Return this process's rows. A warm start keeps the known ones, and freezes them if it pre-trains."""
        config = self.model.config
        table = ShardedTable(config.inputs.item_row_count, config.sort.item_width, run.device)
        known_rows = (self.init_model or self.model).items
        if self.data.clicks:
            table.frozen_row_count = len(known_rows)
        # Without pre-training, a new item of a warm start begins as the unknown item, which stood for it.
        new_row = self.init_model.network.unknown_item if self.init_model and not self.data.clicks else None
        fill_item_table(table, run.seed, known_rows, new_row)
        return table

    def _pretrain_embeddings(self, table: ShardedTable, run: RunOptions, workspace: Workspace) -> TrainingResult | None:
        """Run the pre-training stage, and return its result, or None if nothing is pre-trained."""
        if not self.preset.pretraining or not self.data.clicks:
            return None
        minutes = run.minutes * PRETRAINING_TIME_FRACTION if run.minutes else None
        pretraining_run = dataclasses.replace(run, epochs=None, minutes=minutes, start_from=None)
        return pretrain_item_embeddings(
            table,
            self.model.config.sort,
            self.data.clicks,
            self.preset.pretraining,
            pretraining_run,
            workspace.get_checkpointer("items"),
        )
