"""Generative pre-training (GPSD): a causal model predicts the next clicked item, and the ranker takes its embeddings.

A click is a row whose first label is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core import devices
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.chunks import ArrayBuilder, iterate_group_slices, iterate_slices, map_chunks
from genrec_deploy.data.ragged import WindowedBatches, concat_ranges
from genrec_deploy.ranking.config import SortConfig
from genrec_deploy.ranking.data.splits import Samples
from genrec_deploy.ranking.modeling.block import NORM_EPSILON, Block, TokenLayout, build_linear, precompute_rope_table
from genrec_deploy.ranking.modeling.sort import EMBEDDING_STD, Projection
from genrec_deploy.ranking.presets import PretrainingConfig
from genrec_deploy.ranking.training.item_table import look_up_items
from genrec_deploy.training.config import RunOptions, TrainingResult
from genrec_deploy.training.resume import ResumeCheckpointer
from genrec_deploy.training.sharded_table import ShardedTable
from genrec_deploy.training.task import Task
from genrec_deploy.training.trainer import train_module


class NextClickModel(nn.Module):
    """SORT's blocks with full causal attention, a dense feed-forward and no pruning, over item embeddings only.

    The item embedding table is not one of its parameters.
    """

    rope_table: Tensor

    def __init__(self, ranker_config: SortConfig, layer_count: int) -> None:
        super().__init__()
        config = ranker_config.model_copy(update={"layers": layer_count, "window": 0, "experts": 0})
        self.register_buffer("rope_table", precompute_rope_table(config, config.history))
        self.input_projection = Projection(config.item_width, config.width)
        self.blocks = nn.ModuleList(Block(config, config.history, config.history) for _ in range(layer_count))
        self.output_projection = nn.Sequential(
            nn.RMSNorm(config.width, NORM_EPSILON),
            build_linear(config.width, config.item_width),
        )

    def forward(self, embeddings: Tensor, lengths: Tensor) -> Tensor:
        """Predict the next item's embedding for the left-padded `embeddings`. Both are (batch, clicks, item_width)."""
        layout = TokenLayout(
            prefix_lengths=lengths,
            candidate_counts=torch.zeros_like(lengths),
            max_candidates=0,
            rope_table=self.rope_table,
        )
        x = self.input_projection(embeddings)
        for block in self.blocks:
            x, _ = block(x, layout)
        return self.output_projection(x)


@dataclass(frozen=True)
class ClickSequences:
    """Windows over each user's clicks. A window's inputs start at `start`, and its targets at `start + 1`."""

    item_rows: np.ndarray  # each click's row of the item embedding table, sorted by user and time
    starts: np.ndarray  # each window's first index in `item_rows`
    lengths: np.ndarray  # each window's number of inputs
    is_target: np.ndarray  # for each click, whether this split's loss predicts it

    @classmethod
    def from_samples(cls, samples: Samples) -> "ClickSequences":
        """Cut the clicks on items with an embedding into windows, and keep those with a target in `samples`."""
        encoded_log = samples.encoded_log
        user_indices = encoded_log.log.user_indices
        is_in_split = map_chunks(lambda chunk: np.zeros(len(chunk), bool), user_indices)
        candidate_rows = samples.get_candidate_rows()
        for chunk in iterate_slices(len(candidate_rows)):
            is_in_split[candidate_rows[chunk]] = True

        item_rows, starts, lengths, is_target = (ArrayBuilder() for _ in range(4))
        for chunk in iterate_group_slices(user_indices):
            rows = encoded_log.tables.item_rows[encoded_log.item_indices[chunk], 0]
            is_click = (encoded_log.labels[chunk, 0] == 1) & (rows > 0)
            if samples.split == "training":  # validation also takes the clicks of the training split as inputs
                is_click &= is_in_split[chunk]
            targets = is_in_split[chunk][is_click]
            window_starts, window_lengths = _cut_windows(
                user_indices[chunk][is_click], targets, encoded_log.max_history
            )
            starts.append(window_starts + item_rows.length)
            lengths.append(window_lengths)
            item_rows.append(rows[is_click])
            is_target.append(targets)
        return cls(item_rows.finish(), starts.finish(), lengths.finish(), is_target.finish())

    def make_batches(self, batch_size: int, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """Return one epoch of shuffled batches, each of windows with similar lengths."""
        return WindowedBatches(self.lengths, batch_size, rng)

    def get_input_indices(self, batch: np.ndarray) -> np.ndarray:
        """Return the concatenated click indices of the inputs of the windows in `batch`."""
        return concat_ranges(self.starts[batch], self.lengths[batch])


def _cut_windows(user_indices: np.ndarray, is_target: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and the lengths of the windows that have a target, given each click's user."""
    index_within_user = np.arange(len(user_indices)) - user_indices.searchsorted(user_indices)
    starts = np.flatnonzero(index_within_user % max_length == 0)
    user_ends = user_indices.searchsorted(user_indices[starts], "right")
    lengths = np.minimum(user_ends - starts - 1, max_length)
    cumulative_targets = is_target.cumsum()
    has_target = cumulative_targets[starts + lengths] > cumulative_targets[starts]
    return starts[has_target], lengths[has_target]


@dataclass
class SampledSoftmaxTask(Task):
    """Cross-entropy of the next click against uniformly sampled negatives, with cosine similarities as logits."""

    model: NextClickModel
    item_table: ShardedTable
    samples: ClickSequences
    config: PretrainingConfig
    device: devices.Device
    seed: int = 0  # of the negatives; validation keeps it, so that its losses are comparable

    def get_trainable_table(self) -> ShardedTable | None:
        return self.item_table if self.item_table.is_trainable else None

    def begin_batch(self, seed: int) -> None:
        self.seed = seed

    def count_loss_terms(self, batch: np.ndarray) -> int:
        return int(self.samples.is_target[self.samples.get_input_indices(batch) + 1].sum())

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        padded_rows, target_indices, next_rows = self._build_inputs(batch)
        sampled_rows = np.random.default_rng(self.seed).integers(1, self.item_table.row_count, self.config.negatives)
        items = look_up_items(self.item_table.look_up, padded_rows, next_rows, sampled_rows)
        arrays = (padded_rows, self.samples.lengths[batch], target_indices, next_rows, sampled_rows)
        input_rows, lengths, prediction_indices, target_rows, negative_rows = (
            devices.copy_to_device(array, self.device) for array in arrays
        )
        predictions = self.model(F.embedding(input_rows, items), lengths)
        predictions = predictions.flatten(0, 1).index_select(0, prediction_indices)
        positives = F.embedding(target_rows, items)
        negatives = F.embedding(negative_rows, items)

        predictions = F.normalize(predictions.float(), dim=1)
        positives = F.normalize(positives.float(), dim=1)
        negatives = F.normalize(negatives.float(), dim=1)

        negative_cosines = (predictions @ negatives.T).float()
        negative_cosines = negative_cosines.masked_fill(target_rows[:, None] == negative_rows, -torch.inf)
        positive_cosines = (predictions * positives).sum(1, keepdim=True)
        logits = torch.cat([positive_cosines, negative_cosines], 1) / self.config.temperature
        return -logits.log_softmax(1)[:, 0].mean()

    def _build_inputs(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the left-padded inputs (batch, clicks), the flat indices of those with a target, and the targets."""
        clicks = self.samples
        lengths = clicks.lengths[batch]
        input_indices = clicks.get_input_indices(batch)
        has_target = clicks.is_target[input_indices + 1]
        target_rows = clicks.item_rows[input_indices + 1][has_target].astype(np.int64)

        valid_mask = np.arange(-lengths.max(), 0) >= -lengths[:, None]
        input_rows = np.zeros(valid_mask.shape, np.int64)
        input_rows[valid_mask] = clicks.item_rows[input_indices]
        return input_rows, np.flatnonzero(valid_mask)[has_target], target_rows


class ClickSplits(NamedTuple):
    """The data of pre-training."""

    training: ClickSequences
    validation: ClickSequences


def build_click_splits(training_samples: Samples, validation_samples: Samples) -> ClickSplits | None:
    """Return the clicks of both splits, or None if one has no click to predict."""
    splits = ClickSplits(ClickSequences.from_samples(training_samples), ClickSequences.from_samples(validation_samples))
    if not splits.training.starts.size or not splits.validation.starts.size:
        log_info(
            "the training or validation split has no click that follows another by the same user, so nothing is "
            "pre-trained: the item embeddings train with the ranker"
        )
        return None
    log_info(f"pre-training on {splits.training.lengths.sum():,} clicks")
    return splits


def pretrain_item_embeddings(
    item_table: ShardedTable,
    ranker_config: SortConfig,
    clicks: ClickSplits,
    config: PretrainingConfig,
    run: RunOptions,
    checkpointer: ResumeCheckpointer,
) -> TrainingResult:
    """Pre-train `item_table` in place, then freeze it.

    Rows that are already frozen come from a warm start. They keep their values, and the other rows are trained in the
    same space.
    """
    model = NextClickModel(ranker_config, config.layers).to(run.device)
    training_task = SampledSoftmaxTask(model, item_table, clicks.training, config, run.device)
    validation_task = SampledSoftmaxTask(model, item_table, clicks.validation, config, run.device)
    result = train_module(model, training_task, validation_task, config.training, run, checkpointer)

    # The cosine loss does not constrain the embedding norm, so rescale to the initial norm.
    trained_rows = item_table.weight[item_table.count_local_rows(item_table.frozen_row_count) :]
    trained_rows *= EMBEDDING_STD * item_table.width**0.5 / trained_rows.norm(dim=1, keepdim=True)
    item_table.frozen_row_count = item_table.row_count
    return result
