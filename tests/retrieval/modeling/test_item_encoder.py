"""Sid-Mlp-Item, whose encoder reads one token for each item."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import genrec_deploy
from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.retrieval.config import ItemEncoderConfig, RetrievalLimits
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.export.modules import SearchModule
from genrec_deploy.retrieval.family import RETRIEVAL
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.signature import make_input_builder
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from genrec_deploy.retrieval.training.warm_start import warm_start_student
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    TINY_STUDENT_CONFIG,
    assert_same_responses,
    build_random_model,
    compute_beam_scores,
    list_table_tensors,
    perturb_parameters,
    run_cli,
    run_cli_expecting_error,
    save_model,
)

ITEM_STUDENT_CONFIG = TINY_STUDENT_CONFIG.model_copy(
    update={"item_encoder": ItemEncoderConfig(layers=2, token_hidden=14)}
)


def build_item_student(codebooks):
    """Return a random student of a random teacher, and its assets for 20 random items."""
    codes = np.random.default_rng(0).integers(codebooks, size=(20, len(codebooks)))
    teacher, teacher_assets = build_random_model("teacher", codes, codebooks, history=5)
    module = perturb_parameters(build_student(teacher, ITEM_STUDENT_CONFIG))
    return module, RetrievalAssets(module.config, teacher_assets.catalog)


@settings(max_examples=20)
@given(
    codebooks=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    histories=st.lists(st.lists(st.integers(0, 19), max_size=7), min_size=1, max_size=4),
    data_dependent=st.booleans(),
)
def test_export_module_matches_eager_on_each_request_alone(codebooks, histories, data_dependent):
    module, assets = build_item_student(codebooks)
    eager = EagerRetriever(module, assets, RetrievalLimits(beam=20))
    search_module = SearchModule(module, 20, torch.float32, data_dependent)
    build_inputs = make_input_builder(assets.config, "cpu", "fp32")

    def run_search(tokens, trie_tables, filter_tables):
        inputs = map(torch.from_numpy, (*build_inputs(tokens), *trie_tables, *filter_tables))
        return [output.numpy() for output in search_module(*inputs)[:2]]

    requests = [{"history": history} for history in histories]
    expected_responses = [eager.predict([request])[0] for request in requests]
    assert_same_responses(eager.predict(requests), expected_responses)
    assert_same_responses(Retriever(assets, eager.trie, eager.limits, run_search).predict(requests), expected_responses)


def test_traced_graph_accepts_the_narrowest_input():
    """AOTInductor keeps the tracer's assertions on shapes, which an ONNX graph omits."""
    module, assets = build_item_student([6, 6])
    eager = EagerRetriever(module, assets, RetrievalLimits(beam=5))
    graph = RETRIEVAL.export.build_graphs(eager, "fp32", data_dependent=True)["search"]
    tokens, _ = eager.encode_requests([[]], [""])
    (grid,) = make_input_builder(assets.config, "cpu", "fp32")(tokens)
    _, scores, *_ = graph.trace("cpu", {}).module()(torch.from_numpy(grid), *list_table_tensors(eager, tokens))
    np.testing.assert_allclose(scores.detach(), compute_beam_scores(eager, tokens), atol=1e-5)


def test_encoder_has_a_state_for_each_item_and_depends_on_their_order():
    module, assets = build_item_student([6, 6, 6])
    eager = EagerRetriever(module, assets, RetrievalLimits())
    tokens, _ = eager.encode_requests([["1", "2", "3"], ["3", "2", "1"], []], [""] * 3)
    states, valid_mask = module.encode(*map(torch.from_numpy, tokens.to_padded()))
    assert valid_mask.sum(1).tolist() == [4, 4, 1]
    assert (states[0, 0] - states[1, 0]).abs().max() > 1e-4


def test_student_retains_the_teachers_quality(item_student):
    description = run_cli("inspect", item_student, "--json").json()
    assert description["model"] == "sid-mlp-item"
    assert description["origin"]["kept"] > 0.85


def test_onnx_bundle_passes_verification_after_a_catalog_update(item_student, export_bundle, data_directory, tmp_path):
    catalog = json.loads((data_directory / "catalog.json").read_text())
    withdrawn_item, *_ = catalog
    catalog["new"] = catalog.pop(withdrawn_item)
    (tmp_path / "catalog.json").write_text(json.dumps(catalog))
    bundle = tmp_path / "bundle"
    run_cli("catalog", export_bundle(item_student, "onnx"), "--catalog", tmp_path / "catalog.json", "-o", bundle)
    assert run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()["passed"]

    # The new item has the withdrawn item's codes, so it has the same effect in a history.
    (expected,) = genrec_deploy.load(item_student).predict([{"history": [withdrawn_item]}], k=1)
    (actual,) = genrec_deploy.load(bundle).predict([{"history": ["new"]}], k=1)
    assert actual["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_student_of_a_language_model_has_none_of_its_layers(lm_student_checkpoint, tmp_path):
    directory = lm_student_checkpoint.parent
    options = ("--data", directory / "log.json", "--preset", "sid-mlp-item", "--epochs", 1, "--floor", 0)
    run_cli("distill", directory / "teacher", *options, "-o", tmp_path / "student")
    config = open_checkpoint(tmp_path / "student").manifest.config
    assert (config["language"], config["vocabulary"]["prompt"]) == (None, None)
    (response,) = genrec_deploy.load(tmp_path / "student").predict([{"history": ["item1", "item8"]}], k=5)
    assert len(response["items"]) == 5


def test_warm_start_keeps_each_codes_embedding_when_a_codebook_grows(tmp_path):
    previous, assets = build_item_student([6, 6, 6])
    checkpoint = open_checkpoint(save_model(tmp_path / "previous", previous, assets))
    teacher, teacher_assets = build_random_model("teacher", assets.catalog.codes, [9, 6, 6], history=5)
    module = warm_start_student(checkpoint, teacher, teacher_assets, ITEM_STUDENT_CONFIG)

    requests = [{"history": ["1", "2"]}, {"history": []}]
    actual = EagerRetriever(module, RetrievalAssets(module.config, assets.catalog), RetrievalLimits()).predict(requests)
    assert_same_responses(actual, EagerRetriever(previous, assets, RetrievalLimits()).predict(requests))


def test_warm_start_from_another_type_of_student_is_rejected(teacher, student, log_path, tmp_path):
    options = ("--data", log_path, "--preset", "sid-mlp-item", "--from", student, "-o", tmp_path / "student")
    assert "trains a sid-mlp-item student" in run_cli_expecting_error("distill", teacher, *options)
