"""The eager and the exportable beam search, compared with a reference that scores every item."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.export.decoder import ExportTeacher
from genrec_deploy.retrieval.export.modules import SearchModule
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.modeling.tiger import Tiger
from tests.support import assert_same_responses, build_random_model, perturb_parameters

MAX_HISTORY = 5
EXHAUSTIVE_BEAM_WIDTH = 40  # more than the item count of any catalog below


@st.composite
def draw_catalog(draw):
    """Return the codebook sizes and each item's semantic ID. Several items may share an ID."""
    codebooks = draw(st.lists(st.integers(1, 9), min_size=1, max_size=6))
    id_strategy = st.tuples(*(st.integers(0, size - 1) for size in codebooks))
    semantic_ids = draw(st.lists(id_strategy, min_size=1, max_size=25))
    duplicate_ids = draw(st.lists(st.sampled_from(semantic_ids), max_size=12))
    return codebooks, draw(st.permutations(semantic_ids + duplicate_ids))


def build_export_retriever(eager, data_dependent):
    """Return a retriever that runs the module that `export` traces, without tracing it."""
    module = SearchModule(eager.module, eager.limits.beam, torch.float32, data_dependent)

    def run_search(tokens, trie_tables, filter_tables):
        packed_rows = tokens.to_packed_rows(eager.assets.config.vocabulary.max_sequence_length)
        inputs = map(torch.from_numpy, (*packed_rows, *trie_tables, *filter_tables))
        return [output.numpy() for output in module(*inputs)[:2]]

    return Retriever(eager.assets, eager.trie, eager.limits, run_search)


@torch.no_grad()
def compute_prefix_scores(module, codes, history):
    """Return the log-probability of every prefix of every semantic ID in `codes`, by teacher forcing."""
    vocabulary = module.config.vocabulary
    history_tokens = [
        vocabulary.offsets[level] + code
        for item in history[-MAX_HISTORY:]
        for level, code in enumerate(codes[int(item)])
    ]
    token_ids = torch.tensor([[vocabulary.first_user, *history_tokens, vocabulary.end]]).expand(len(codes), -1)
    valid_mask = torch.ones_like(token_ids, dtype=torch.bool)
    level_logits = module.decode(*module.encode(token_ids, valid_mask), torch.tensor(codes))

    scores = {(): 0.0}
    for level, item_logits in enumerate(level_logits):
        for logits, semantic_id in zip(item_logits, codes, strict=True):
            prefix = semantic_id[:level]
            sibling_codes = sorted({other_id[level] for other_id in codes if other_id[:level] == prefix})
            log_normalizer = logits[sibling_codes].logsumexp(0) if module.renormalizes else 0
            scores[semantic_id[: level + 1]] = scores[prefix] + float(logits[semantic_id[level]] - log_normalizer)
    return scores


def run_reference_search(module, codes, history, beam_width, live_mask):
    """Return the response of a beam search in plain Python, with at most `beam_width` items."""
    scores = compute_prefix_scores(module, codes, history)
    live_items = {str(row): semantic_id for row, semantic_id in enumerate(codes) if live_mask[row]}
    beams = [()]
    for level in range(len(codes[0])):
        children = {semantic_id[: level + 1] for semantic_id in live_items.values() if semantic_id[:level] in beams}
        beams = sorted(children, key=scores.get, reverse=True)[:beam_width]
    items = [item for beam in beams for item, semantic_id in live_items.items() if semantic_id == beam][:beam_width]
    return {"items": items, "scores": [scores[live_items[item]] for item in items]}


@pytest.mark.parametrize("kind", ["student", "teacher"], ids=["sid-mlp", "tiger"])
@given(catalog=draw_catalog(), beam_width=st.sampled_from([1, 3, 8, EXHAUSTIVE_BEAM_WIDTH]), withdraw=st.booleans())
# A single item.
@example(catalog=([1], [(0,)]), beam_width=EXHAUSTIVE_BEAM_WIDTH, withdraw=False)
# Many items with the same semantic ID.
@example(catalog=([4, 3, 2], [(2, 1, 0)] * 30), beam_width=8, withdraw=False)
# Six levels, one of which has a single code.
@example(
    catalog=([2, 9, 1, 5, 3, 7], [(row % 2, row % 9, 0, row % 5, row % 3, row % 7) for row in range(37)]),
    beam_width=EXHAUSTIVE_BEAM_WIDTH,
    withdraw=True,
)
# Codebooks that are too large for a dense table at the second level.
@example(catalog=([700, 600, 2], [(699, 599, 1), (699, 0, 0), (3, 4, 1)]), beam_width=3, withdraw=False)
def test_beam_search_matches_the_reference(kind, catalog, beam_width, withdraw):
    codebooks, codes = catalog
    module, assets = build_random_model(kind, codes, codebooks, MAX_HISTORY)
    rng = np.random.default_rng(len(codes))
    withdrawn_fraction = 0.4 if withdraw else 0
    live_mask = rng.random(len(codes)) > withdrawn_fraction
    assets = dataclasses.replace(assets, catalog=dataclasses.replace(assets.catalog, live=live_mask))
    histories = [[str(row) for row in rng.integers(len(codes), size=length)] for length in (0, 1, 7, 2, 3)]
    requests = [{"history": history} for history in histories]
    expected_responses = [run_reference_search(module, codes, history, beam_width, live_mask) for history in histories]

    eager = EagerRetriever(module, assets, RetrievalLimits(beam=beam_width))
    export_retrievers = [build_export_retriever(eager, data_dependent) for data_dependent in (True, False)]
    for retriever in (eager, *export_retrievers):
        responses = retriever.predict(requests, beam_width)
        assert_same_responses(responses, expected_responses)
        assert all(live_mask[int(item)] for response in responses for item in response["items"])

    item_scores = eager.rescore_items(requests, [expected["items"] for expected in expected_responses])
    for scores, expected in zip(item_scores, expected_responses, strict=True):
        assert [scores[item] for item in expected["items"]] == pytest.approx(expected["scores"], abs=1e-4)


@pytest.mark.parametrize("beam_width", [3, EXHAUSTIVE_BEAM_WIDTH])
def test_folded_teacher_decoder_matches_eager(beam_width):
    codebooks = (4, 3, 5, 2)
    codes = np.random.default_rng(0).integers(codebooks, size=(30, 4))
    plain_module, assets = build_random_model("teacher", codes, codebooks)
    config = plain_module.config.model_copy(update={"t5": plain_module.config.t5.model_copy(update={"head_width": 12})})
    module = perturb_parameters(Tiger(config))
    assert isinstance(SearchModule(module, beam_width, torch.float32, data_dependent=True).decoder, ExportTeacher)

    eager = EagerRetriever(module, assets, RetrievalLimits(beam=beam_width))
    requests = [{"history": list(map(str, range(length)))} for length in (0, 5, 2)]
    actual = build_export_retriever(eager, data_dependent=True).predict(requests, beam_width)
    assert_same_responses(actual, eager.predict(requests, beam_width))


def test_items_with_the_same_semantic_id_are_in_catalog_order():
    module, assets = build_random_model("student", [(1, 1), (0, 0), (1, 1), (0, 0), (1, 1)], (2, 2))
    (response,) = EagerRetriever(module, assets, RetrievalLimits()).predict([{"history": []}])
    assert response["items"] in (["0", "2", "4", "1", "3"], ["1", "3", "0", "2", "4"])
    assert np.exp(sorted(set(response["scores"]))).sum() == pytest.approx(1)


def test_trie_size_depends_on_the_item_count_and_not_on_the_maximum_fan_out():
    item_count = 50_000
    max_fan_out = 250
    rows = np.arange(item_count)
    codes = np.column_stack([rows % 16, rows // 16 % 16, rows // 256, np.zeros_like(rows)])
    codes[:max_fan_out, :3] = 0
    codes[:max_fan_out, 3] = np.arange(max_fan_out)

    module, assets = build_random_model("student", codes, (16, 16, 256, 256))
    trie = EagerRetriever(module, assets, RetrievalLimits()).trie
    byte_count = sum(array.nbytes for array in trie.to_arrays().values())
    assert byte_count < 50 * item_count
