"""Runs a checkpoint in eager PyTorch. `verify` uses it as the reference for parity and as the latency baseline."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.ranking.catalog.quantized_table import QuantizedTable
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import RankingLimits
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.ranking.inference.signature import InputSplitter
from genrec_deploy.ranking.modeling.block import KeysValues
from genrec_deploy.ranking.modeling.sort import Sort, SortInputs


def to_tensors(arrays: Iterable[np.ndarray], device: devices.Device) -> list[Tensor]:
    """Return each array as a tensor on `device`. On the CPU, a tensor shares its array's memory."""
    return [torch.from_numpy(array).to(device) for array in arrays]


class EagerBackend:
    """Implements `RankingBackend` with a `Sort` module's network.

    Attributes:
        embeddings: The embedding tables on the host, by their names as inputs.
    """

    def __init__(
        self,
        module: Sort,
        embeddings: Mapping[str, np.ndarray],
        device: devices.Device,
        precision: devices.Precision = "fp32",
        threads: int | None = None,
    ) -> None:
        """Move the module's network to `device` in place, and copy `embeddings` there."""
        self.network = module.eval().network.to(device)
        self.splitter = InputSplitter(module.config)
        self.embeddings = embeddings
        self.device_embeddings = dict(zip(embeddings, to_tensors(embeddings.values(), device), strict=True))
        self.device = device
        self.precision = precision
        self.threads = threads

    def build_inputs(self, arrays: Mapping[str, np.ndarray]) -> SortInputs:
        """Return the network's inputs, given a result of `InputSplitter.split_batch`."""
        tensors = dict(zip(arrays, to_tensors(arrays.values(), self.device), strict=True))
        return SortInputs(**self.device_embeddings, **tensors)

    @torch.inference_mode()
    def prefill(self, batch: Batch, return_cache: bool) -> tuple[np.ndarray, list[KeysValues]]:
        devices.set_thread_count(self.threads)
        arrays = self.splitter.split_batch(batch, with_events=True)
        with devices.autocast(self.device, self.precision), devices.record_device_time():
            logits, cache = self.network.prefill(self.build_inputs(arrays))
        return logits.cpu().numpy(), cache

    @torch.inference_mode()
    def score(self, batch: Batch, cache: list[KeysValues]) -> np.ndarray:
        devices.set_thread_count(self.threads)
        inputs = self.build_inputs(self.splitter.split_batch(batch, with_events=False))
        with devices.autocast(self.device, self.precision), devices.record_device_time():
            return self.network.score(inputs, cache).cpu().numpy()


class EagerRanker(Ranker):
    """A `Ranker` that runs `module` in evaluation mode, with its item tables rounded to `limits.table_precision`."""

    backend: EagerBackend

    def __init__(
        self,
        module: Sort,
        tables: FeatureTables,
        limits: RankingLimits,
        device: devices.Device = "cpu",
        precision: devices.Precision = "fp32",
        threads: int | None = None,
    ) -> None:
        """Move the module's network to `device` in place. Raise MachineError if that is unavailable."""
        devices.require_device(device)
        self.module = module
        feature_table = module.features.numpy(force=True)
        item_table = QuantizedTable.from_matrix(module.items.numpy(force=True), limits.table_precision)
        embeddings = item_table.to_arrays("items") | {"features": feature_table}
        backend = EagerBackend(module, embeddings, device, precision, threads)
        super().__init__(
            module.config, tables.attach_embeddings(feature_table, limits.table_precision), limits, backend, device
        )

    def restore_table_precision(self) -> "EagerRanker":
        """Return this model with the checkpoint's fp32 item tables, against which rounding them is measured."""
        if self.limits.table_precision == "fp32":
            return self
        limits = self.limits.model_copy(update={"table_precision": "fp32"})
        return EagerRanker(self.module, self.tables, limits, self.device, self.backend.precision, self.backend.threads)
