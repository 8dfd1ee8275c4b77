"""The weight rescaling that keeps an fp16 export's activations in range."""

import numpy as np
import pytest
import torch

from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.export import modules
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from tests.support import build_random_model, compute_beam_scores, list_table_tensors

BEAM_WIDTH = 5


@pytest.mark.parametrize("kind", ["student", "teacher"], ids=["sid-mlp", "tiger"])
@torch.no_grad()
def test_rescaling_prevents_fp16_overflow(kind, monkeypatch):
    codes = np.random.default_rng(0).integers(6, size=(40, 3))
    module, assets = build_random_model(kind, codes, (6, 6, 6))
    for name, weight in module.named_parameters():
        if name.endswith(("feed_forward.up.weight", "attention.v.weight", "cross.v.weight")):
            weight *= 1e5
    eager = EagerRetriever(module, assets, RetrievalLimits(beam=BEAM_WIDTH))
    tokens = eager.encode_requests([["1", "2", "3"], []], ["", ""])[0]
    packed_rows = tokens.to_packed_rows(assets.config.vocabulary.max_sequence_length)
    inputs = [*map(torch.from_numpy, packed_rows), *list_table_tensors(eager, tokens)]

    def compute_fp16_top_scores():
        search_module = modules.SearchModule(module, BEAM_WIDTH, torch.float16, data_dependent=False)
        scores = search_module(*inputs)[1]
        return scores[:, 0].numpy()

    expected_scores = compute_beam_scores(eager, tokens)
    np.testing.assert_allclose(compute_fp16_top_scores(), expected_scores[:, 0], atol=0.02)

    # These weights do overflow without the rescaling.
    monkeypatch.setattr(modules, "rescale_for_fp16", lambda _: None)
    assert not np.isfinite(compute_fp16_top_scores()).any()
