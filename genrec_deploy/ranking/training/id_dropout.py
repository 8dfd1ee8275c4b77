"""Masks items and feature values in training, to train the unknown and missing embeddings that serving uses."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genrec_deploy.data.chunks import count_values, iterate_slices, take_rows
from genrec_deploy.ranking.config import FIRST_PROFILE_COLUMN, MISSING_ROW, UNKNOWN_ROW, FeatureSchema, PooledFeature
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.data.pooled_values import Bags
from genrec_deploy.ranking.data.splits import Samples
from genrec_deploy.ranking.presets import InputConfig
from genrec_deploy.ranking.training.pooling import list_pooled_sources

STREAM_OFFSET_BITS = 16
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2^64 divided by the golden ratio, for Fibonacci hashing


class KeyedRandom:
    """Draws random numbers that depend on the seed and on a key, such as a sample's index.

    So a step masks the same values however it is divided among micro-batches and processes.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.draw_count = 0

    def draw_uniform(self, keys: np.ndarray, *shape: int) -> np.ndarray:
        """Return numbers in [0, 1) of the shape (keys, *shape). A longer first axis of `shape` only appends some."""
        self.draw_count += 1
        size = int(np.prod(shape))
        rng = np.random.default_rng([self.seed, self.draw_count])
        stream = rng.random((1 << STREAM_OFFSET_BITS) + size, np.float32)
        offsets = (keys.astype(np.uint64) * HASH_MULTIPLIER) >> np.uint64(64 - STREAM_OFFSET_BITS)
        return sliding_window_view(stream, size)[offsets].reshape(len(keys), *shape)


class IdDropout:
    """The probabilities with which values are masked. Rare values are masked more often.

    The values in `init_schema`, which a warm start has already trained, do not count as rare, whatever their
    frequency in `samples`.
    """

    def __init__(self, samples: Samples, config: InputConfig, init_schema: FeatureSchema | None = None) -> None:
        schema = samples.encoded_log.tables.schema
        # For each row of the two embedding tables, the probability that it is replaced by the unknown embedding.
        self.item_probabilities, self.feature_probabilities = (
            np.maximum(config.id_dropout, config.rarity / (config.rarity + np.maximum(counts, 1))).astype(np.float32)
            for counts in _count_embedding_rows(samples)
        )
        self.missing_probability = config.id_dropout
        if init_schema:
            self.item_probabilities[: init_schema.item_row_count] = config.id_dropout
            for init_feature, feature in zip(init_schema.all_features, schema.all_features, strict=True):
                trained_row_count = init_feature.end - init_feature.offset
                self.feature_probabilities[feature.offset : feature.offset + trained_row_count] = config.id_dropout

        # For each row of the feature embedding table, the missing row of its feature.
        self.missing_rows = np.empty(schema.feature_row_count, np.int64)
        for feature in schema.all_features:
            feature_slice = slice(feature.offset, feature.end)
            self.missing_rows[feature_slice] = feature.offset + MISSING_ROW
            if feature.edges is not None:  # a numeric value is never unknown
                self.feature_probabilities[feature_slice] = 0

    def mask_batch(self, batch: Batch, sample_indices: np.ndarray, random: KeyedRandom) -> None:
        """Mask `batch`, which holds the samples at `sample_indices`, in place."""
        events = batch.events[:, ::-1]  # its padding is then at the end, where it shifts no random number
        for tokens in (events, batch.candidates):
            item_rows = tokens[..., 0]
            is_unknown = random.draw_uniform(sample_indices, item_rows.shape[1]) < self.item_probabilities[item_rows]
            item_rows[is_unknown] = 0

        profile_rows = batch.requests[:, None, FIRST_PROFILE_COLUMN:]
        for rows in (events[..., 1:], batch.candidates[..., 1:], profile_rows):  # (batch, tokens, features)
            # As in serving, each value can be unknown independently, but a request omits an entire column.
            is_unknown = random.draw_uniform(sample_indices, *rows.shape[1:]) < self.feature_probabilities[rows]
            rows[is_unknown] = self.missing_rows[rows[is_unknown]] + (UNKNOWN_ROW - MISSING_ROW)
            request_indices, columns = self.draw_omissions(sample_indices, rows.shape[2], random).nonzero()
            rows[request_indices, :, columns] = self.missing_rows[rows[request_indices, :, columns]]

    def draw_omissions(self, sample_indices: np.ndarray, feature_count: int, random: KeyedRandom) -> np.ndarray:
        """Return a (samples, features) mask of the columns that a request omits."""
        return random.draw_uniform(sample_indices, feature_count) < self.missing_probability

    def mask_list_rows(
        self, feature: PooledFeature, rows: np.ndarray, list_indices: np.ndarray, random: KeyedRandom
    ) -> np.ndarray:
        """Return `rows` with some replaced by the unknown row. `list_indices` identifies the list of each."""
        keys = list_indices * len(self.missing_rows) + rows
        is_unknown = random.draw_uniform(keys, 1)[:, 0] < self.feature_probabilities[rows]
        return np.where(is_unknown, feature.offset + UNKNOWN_ROW, rows)


def _count_embedding_rows(samples: Samples) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of candidates of `samples` that use each row of the item table and of the feature table."""
    encoded_log = samples.encoded_log
    tables = encoded_log.tables
    log_rows = samples.get_candidate_rows()
    counts_by_item = count_values(take_rows(encoded_log.item_indices, log_rows), len(tables.item_rows))
    user_indices = take_rows(encoded_log.log.user_indices, log_rows)
    counts_by_user = count_values(user_indices, len(encoded_log.profile))

    item_counts = np.bincount(tables.item_rows[:, 0], counts_by_item, tables.schema.item_row_count)
    feature_counts = np.zeros(tables.schema.feature_row_count)
    np.add.at(feature_counts, tables.item_rows[:, 1:], counts_by_item[:, None])
    np.add.at(feature_counts, encoded_log.profile, counts_by_user[:, None])
    for chunk in iterate_slices(len(log_rows)):
        for rows in (encoded_log.context, encoded_log.outcomes):
            np.add.at(feature_counts, rows[log_rows[chunk]], 1)
    for feature, values, codes in list_pooled_sources(encoded_log):
        if isinstance(values, Bags):
            counts = count_values(
                take_rows(codes, user_indices if feature.kind == "profile" else log_rows), len(values)
            )
            np.add.at(feature_counts, values.concat_rows(), counts.repeat(values.lengths))
    return item_counts, feature_counts
