"""The backend that runs a bundle's two exported graphs. It does not import torch."""

from typing import Any

import numpy as np

from genrec_deploy.artifacts.arrays import load_arrays
from genrec_deploy.artifacts.manifest import Bundle
from genrec_deploy.core.graph import Runners
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.data.features import Batch
from genrec_deploy.ranking.inference.signature import InputSplitter

EMBEDDINGS_DIRECTORY = "embeddings"


class CompiledBackend:
    """Implements `RankingBackend`. The embedding tables are copied to the device once, and passed to every call."""

    def __init__(self, bundle: Bundle, config: RankingConfig, runners: Runners) -> None:
        """Load the embedding tables of `bundle`, and put them on the device. Raise MachineError if they do not fit."""
        signatures = bundle.manifest.graphs
        self.runners = runners
        self.splitter = InputSplitter(config)
        self.prefill_input_names = list(signatures["prefill"].inputs)
        self.prefill_output_count = len(signatures["prefill"].model_outputs)
        self.score_input_names = [name for name in signatures["score"].inputs if name in self.prefill_input_names]
        self.embeddings = load_arrays(bundle.directory / EMBEDDINGS_DIRECTORY)
        self.device_embeddings = {name: runners["prefill"].to_device(table) for name, table in self.embeddings.items()}

    def prefill(self, batch: Batch, return_cache: bool) -> tuple[np.ndarray, Any]:
        inputs = self.device_embeddings | self.splitter.split_batch(batch, with_events=True)
        output_count = self.prefill_output_count if return_cache else 1
        logits, *cache = self.runners["prefill"].run([inputs[name] for name in self.prefill_input_names], output_count)
        # A GPU runner pads its inputs to bucket sizes.
        return logits[: len(batch.requests), : batch.candidates.shape[1]], cache

    def score(self, batch: Batch, cache: Any) -> np.ndarray:
        inputs = self.device_embeddings | self.splitter.split_batch(batch, with_events=False)
        return self.runners["score"].run([*(inputs[name] for name in self.score_input_names), *cache], 1)[0]
