"""The retriever that runs a checkpoint in eager PyTorch. `verify` uses it as the parity and latency reference."""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.catalog.trie import Trie
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.tokens import Tokens
from genrec_deploy.retrieval.inference.predictor import SEARCH_OUTPUT_COUNT, Retriever
from genrec_deploy.retrieval.inference.requests import parse_requests
from genrec_deploy.retrieval.inference.signature import list_intermediate_outputs
from genrec_deploy.retrieval.modeling.base import SemanticIdModel, compute_masked_mean
from genrec_deploy.retrieval.modeling.search import DecodeStep, run_beam_search
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp

RESCORING_BATCH_SIZE = 256
CPU_VALIDATION_BATCH_SIZE = 16  # small enough that a teacher's beams stay in the CPU cache
GPU_VALIDATION_BATCH_SIZE = 256


def to_padded_tensors(tokens: Tokens, device: devices.Device) -> tuple[Tensor, Tensor]:
    """Return the token IDs and the valid mask of `Tokens.to_padded` as tensors on `device`."""
    token_ids, valid_mask = tokens.to_padded()
    return torch.from_numpy(token_ids).to(device), torch.from_numpy(valid_mask).to(device)


class _RescoredItem(NamedTuple):
    request_index: int
    item_id: str
    catalog_row: int


class _ContinuationMasks(dict[tuple[int, ...], np.ndarray]):
    """Maps a prefix of codes to a mask of the next level's codes that continue it in the catalog. It fills lazily."""

    def __init__(self, assets: RetrievalAssets) -> None:
        self.catalog = assets.catalog
        self.codebooks = assets.config.vocabulary.codebooks

    def __missing__(self, prefix: tuple[int, ...]) -> np.ndarray:
        codes = self.catalog.codes
        sorted_rows = self.catalog.sorted_rows
        level = len(prefix)

        def get_prefix(row: int) -> list[int]:
            return codes[row, :level].tolist()

        start = bisect_left(sorted_rows, list(prefix), key=get_prefix)
        stop = bisect_right(sorted_rows, list(prefix), key=get_prefix)
        next_codes = codes[sorted_rows[start:stop], level]
        self[prefix] = np.bincount(next_codes, minlength=self.codebooks[level]) > 0
        return self[prefix]


class EagerRetriever(Retriever):
    """Runs a teacher or a student without the export rewrites. It moves `module` to `device` and sets eval mode."""

    def __init__(
        self,
        module: SemanticIdModel,
        assets: RetrievalAssets,
        limits: RetrievalLimits,
        device: devices.Device = "cpu",
        precision: devices.Precision = "fp32",
        threads: int | None = None,
    ) -> None:
        """Build the catalog's trie, and move `module` in place. Raise MachineError if `device` is unavailable."""
        devices.require_device(device)
        trie = Trie.from_catalog(assets.catalog, assets.config.vocabulary.codebooks)
        super().__init__(
            assets, trie, limits, self._run_search, device, lambda table: torch.from_numpy(table).to(device)
        )
        self.module = module.to(device).eval()
        self.precision = precision
        self.threads = threads

    def replace_catalog(self, catalog: Catalog) -> Self:
        return self.replace_assets(replace(self.assets, catalog=catalog, attributes=None))

    def replace_assets(self, assets: RetrievalAssets) -> Self:
        """Return a model with the same weights and settings that has `assets`."""
        model = type(self)(self.module, assets, self.limits, self.device, self.precision, self.threads)
        model.supports_filters = self.supports_filters
        return model

    @torch.inference_mode()
    def _run_search(
        self, tokens: Tokens, trie_tables: Sequence[Tensor], filter_tables: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        devices.set_thread_count(self.threads)
        token_ids, valid_mask = to_padded_tensors(tokens, self.device)
        with devices.autocast(self.device, self.precision), devices.record_device_time():
            decode_step = self.module.make_decode_step(*self.module.encode(token_ids, valid_mask))
            outputs = self._search_trie(decode_step, len(token_ids), trie_tables, filter_tables)
        return [output.cpu().numpy() for output in outputs[:SEARCH_OUTPUT_COUNT]]

    def _search_trie(
        self,
        decode_step: DecodeStep,
        batch_size: int,
        trie_tables: Sequence[Tensor],
        filter_tables: Sequence[np.ndarray],
    ) -> tuple[Tensor, ...]:
        codebooks = self.assets.config.vocabulary.codebooks
        # With no filter in the batch, the search skips the filter tables, so that the latency reference is not slowed.
        has_filter = bool(filter_tables) and filter_tables[0].any()
        filter_tensors = [torch.from_numpy(table).to(self.device) for table in filter_tables if has_filter]
        return run_beam_search(decode_step, codebooks, trie_tables, batch_size, self.limits.beam, filter_tensors)

    @torch.inference_mode()
    def get_intermediate_outputs(self, tokens: Tokens) -> dict[str, np.ndarray]:
        """Return the outputs of `list_intermediate_outputs` and the final "scores", by name, without autocast."""
        states, valid_mask = self.module.encode(*to_padded_tensors(tokens, self.device))
        outputs = [compute_masked_mean(states, valid_mask)]
        if isinstance(self.module, SidMlp):
            outputs.append(self.module.read_out(states, valid_mask))
        decode_step = self.module.make_decode_step(states, valid_mask)
        batch_size = len(tokens.lengths)
        _, scores, *level_scores = self._search_trie(decode_step, batch_size, *self.get_unfiltered_tables(batch_size))
        outputs += [*level_scores, scores]

        names = [*list_intermediate_outputs(self.assets.config), "scores"]
        return {name: output.cpu().numpy() for name, output in zip(names, outputs, strict=True)}

    @torch.inference_mode()
    def rescore_items(
        self, requests: Sequence[Mapping[str, Any]], items: Sequence[Sequence[str]]
    ) -> list[dict[str, float]]:
        """Score items by teacher forcing, independently of the beam search and the trie.

        Args:
            requests: The requests, as `predict` takes them.
            items: For each request, the IDs of the items to score.

        Returns:
            For each request, the log-probability of each item, by ID. Unknown and withdrawn items are omitted.
        """
        catalog = self.assets.catalog
        live_items = [
            _RescoredItem(request_index, item_id, row)
            for request_index, item_ids in enumerate(items)
            for item_id, row in zip(item_ids, catalog.ids.find_rows(item_ids).tolist(), strict=True)
            if row >= 0 and catalog.live[row]
        ]
        tokens, _ = self.encode_requests(*parse_requests(requests))
        states, valid_mask = self.module.encode(*to_padded_tensors(tokens, self.device))
        continuation_masks = _ContinuationMasks(self.assets)

        scores: list[dict[str, float]] = [{} for _ in requests]
        for start in range(0, len(live_items), RESCORING_BATCH_SIZE):
            batch = live_items[start : start + RESCORING_BATCH_SIZE]
            request_indices = [item.request_index for item in batch]
            catalog_rows = [item.catalog_row for item in batch]
            codes = torch.from_numpy(catalog.codes[catalog_rows]).long().to(self.device)
            batch_scores = self._score_codes(
                states[request_indices], valid_mask[request_indices], codes, continuation_masks
            )
            for item, score in zip(batch, batch_scores.tolist(), strict=True):
                scores[item.request_index][item.item_id] = score
        return scores

    def _score_codes(
        self, states: Tensor, valid_mask: Tensor, codes: Tensor, continuation_masks: _ContinuationMasks
    ) -> Tensor:
        """Return the log-probability (batch,) of each semantic ID in `codes` (batch, levels)."""
        scores = torch.zeros(len(codes), device=self.device)
        for level, log_probabilities in enumerate(self.module.decode(states, valid_mask, codes)):
            if self.module.renormalizes:
                masks = np.stack([continuation_masks[tuple(prefix)] for prefix in codes[:, :level].tolist()])
                is_continuation = torch.from_numpy(masks).to(self.device)
                log_probabilities = log_probabilities.where(is_continuation, -torch.inf).log_softmax(-1)
            scores += log_probabilities.gather(1, codes[:, level, None])[:, 0]
        return scores


def build_validation_retriever(
    module: SemanticIdModel, assets: RetrievalAssets, device: devices.Device
) -> EagerRetriever:
    """Return the retriever that computes the validation metrics at the end of a training run.

    A student runs in fp32. A teacher's search is slow, so it runs in the training precision.
    """
    batch_size = CPU_VALIDATION_BATCH_SIZE if device == "cpu" else GPU_VALIDATION_BATCH_SIZE
    precision = "fp32" if module.config.student else devices.get_training_precision(device)
    return EagerRetriever(module, assets, RetrievalLimits(max_batch=batch_size), device, precision)
