"""Embeds pooled features with gradients. `data.pooled_values` computes the same embeddings in inference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.ops.precision import disable_autocast
from genrec_deploy.ranking.config import FIRST_VALUE_ROW, MISSING_ROW
from genrec_deploy.ranking.data.encoded_log import EncodedLog, PooledSource
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.data.pooled_values import Bags
from genrec_deploy.ranking.data.splits import Samples

if TYPE_CHECKING:
    from genrec_deploy.ranking.training.id_dropout import IdDropout, KeyedRandom


def list_pooled_sources(encoded_log: EncodedLog) -> list[PooledSource]:
    """Return every pooled feature of a log that is encoded with a checkpoint's tables, in schema order."""
    tables = encoded_log.tables
    item_sources = [
        PooledSource(feature, values, encoded_log.item_indices)
        for feature, values in zip(tables.schema.get_pooled_features("item"), tables.item_values, strict=True)
    ]
    return item_sources + encoded_log.pooled_context + encoded_log.pooled_profile


@dataclass
class BatchPooler:
    """Embeds the pooled features of one micro-batch. Each distinct value is embedded once."""

    samples: Samples
    batch: np.ndarray
    feature_table: Tensor
    device: devices.Device
    id_dropout: IdDropout | None
    random: KeyedRandom

    def embed_batch(self, inputs: Batch) -> dict[str, Tensor]:
        """Return the pooled fields of `SortInputs`. `inputs` is the batch's other inputs, for its padding."""
        sources = list_pooled_sources(self.samples.encoded_log)
        token_sources = [source for source in sources if source.feature.kind != "profile"]
        profile_sources = sources[len(token_sources) :]
        fields: dict[str, Tensor] = {}
        if token_sources:
            history_rows = self.samples.get_history_rows(self.batch)
            candidate_rows = self.samples.get_candidate_rows(self.batch)
            log_rows = Batch.from_ragged(inputs.requests, history_rows[:, None], candidate_rows[:, None])
            segments = [log_rows.events[..., 0], log_rows.candidates[..., 0]]
            events, candidates = zip(*(self._embed_source(source, segments) for source in token_sources), strict=True)
            fields |= {"pooled_events": torch.cat(events, 2), "pooled_candidates": torch.cat(candidates, 2)}
        if profile_sources:
            segments = [self.samples.get_user_indices(self.batch)[:, None]]
            embeddings = [self._embed_source(source, segments)[0][:, 0] for source in profile_sources]
            fields["pooled_profile"] = torch.cat(embeddings, 1)
        return fields

    def _embed_source(self, source: PooledSource, segments: list[np.ndarray]) -> list[Tensor]:
        """Return the embeddings for each (batch, tokens) array of indices of `source.codes`."""
        segment_codes = [source.codes[indices] for indices in segments]
        distinct_codes = np.unique(np.concatenate(segment_codes, None))
        missing_embedding = self.feature_table[source.feature.offset + MISSING_ROW, None]
        embeddings = torch.cat([self._embed_values(source, distinct_codes), missing_embedding])
        outputs = []
        for codes in segment_codes:
            positions = distinct_codes.searchsorted(codes)
            if self.id_dropout:
                positions[self.id_dropout.draw_omissions(self.batch, 1, self.random)[:, 0]] = len(distinct_codes)
            outputs.append(F.embedding(self._to_tensor(positions), embeddings))
        return outputs

    def _embed_values(self, source: PooledSource, codes: np.ndarray) -> Tensor:
        feature = source.feature
        values = source.values[codes]
        if isinstance(values, Bags):
            rows = values.concat_rows().astype(np.int64)
            if self.id_dropout:
                list_indices = codes.astype(np.int64).repeat(values.lengths)
                rows = self.id_dropout.mask_list_rows(feature, rows, list_indices, self.random)
            # `embedding_bag` would synchronize a GPU with the host in its backward pass.
            bag_indices = self._to_tensor(np.arange(len(values)).repeat(values.lengths))
            sums = self.feature_table.new_zeros(len(values), self.feature_table.shape[1])
            sums = sums.index_add(0, bag_indices, F.embedding(self._to_tensor(rows), self.feature_table))
            return sums / self._to_tensor(values.lengths)[:, None]

        vectors = self._to_tensor(values.standardize(feature).astype(np.float32))
        with disable_autocast(vectors):
            projections = vectors @ self.feature_table[feature.offset + FIRST_VALUE_ROW : feature.end]
        is_missing = self._to_tensor(values.find_missing(feature))[:, None]
        return self.feature_table[feature.offset + MISSING_ROW].where(is_missing, projections)

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return devices.copy_to_device(array, self.device)
