"""The retriever that runs a bundle's exported search graph. It does not import torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from genrec_deploy.artifacts.manifest import Bundle, BundleManifest
from genrec_deploy.core.graph import Runner, Runners
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.catalog.trie import Trie
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.tokens import Tokens
from genrec_deploy.retrieval.inference.predictor import SEARCH_OUTPUT_COUNT, Retriever
from genrec_deploy.retrieval.inference.signature import SEARCH_GRAPH, has_filter_inputs, make_input_builder

# Every beam attends to a history's padding. Small batches of similar lengths have less of it, and stay in the cache.
CPU_TEACHER_REQUESTS_PER_CALL = 8


class CompiledRetriever(Retriever):
    """Runs the search graph of any target through its `Runner`. The trie's tables stay on the runner's device."""

    def __init__(self, manifest: BundleManifest, runner: Runner, assets: RetrievalAssets, trie: Trie) -> None:
        """Put the trie's tables on the runner's device. Raise MachineError if they do not fit."""
        limits = RetrievalLimits(**manifest.limits)
        super().__init__(assets, trie, limits, self._run_search, manifest.device, runner.to_device)
        self.supports_filters = has_filter_inputs(manifest.graphs[SEARCH_GRAPH])
        self.manifest = manifest
        self.runner = runner
        if manifest.precision == "int8" and assets.config.model == "language-model":
            # The beams' keys follow the prompt's padding, so the rounding would depend on the batch's longest prompt.
            self.requests_per_call = 1
        elif manifest.device == "cpu" and assets.config.model == "tiger":
            self.requests_per_call = min(self.requests_per_call, CPU_TEACHER_REQUESTS_PER_CALL)
        self._build_inputs = make_input_builder(assets.config, manifest.device, manifest.precision)

    @classmethod
    def from_bundle(cls, bundle: Bundle, runners: Runners) -> Self:
        """Load the assets and the trie of `bundle`, whose graph is already loaded in `runners`."""
        assets = RetrievalAssets.load(bundle.directory, bundle.manifest.config)
        trie = Trie.load(bundle.directory, assets.config.vocabulary.codebooks)
        return cls(bundle.manifest, runners[SEARCH_GRAPH], assets, trie)

    def replace_catalog(self, catalog: Catalog) -> Self:
        trie = Trie.from_catalog(catalog, self.assets.config.vocabulary.codebooks)
        return type(self)(self.manifest, self.runner, replace(self.assets, catalog=catalog, attributes=None), trie)

    def get_intermediate_outputs(self, tokens: Tokens) -> dict[str, Any]:
        """Run the graph, and return all of its outputs except the probes, by name."""
        names = self.manifest.graphs[SEARCH_GRAPH].model_outputs
        inputs = self._list_inputs(tokens, *self.get_unfiltered_tables(len(tokens.lengths)))
        return dict(zip(names, self.runner.run(inputs, len(names)), strict=True))

    def _run_search(
        self, tokens: Tokens, trie_tables: Sequence[Any], filter_tables: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        outputs = self.runner.run(self._list_inputs(tokens, trie_tables, filter_tables), SEARCH_OUTPUT_COUNT)
        batch_size = len(tokens.lengths)  # the runner may pad the batch
        return [output[:batch_size] for output in outputs]

    def _list_inputs(self, tokens: Tokens, trie_tables: Sequence[Any], filter_tables: Sequence[Any]) -> list[Any]:
        return [*self._build_inputs(tokens), *trie_tables, *filter_tables]
