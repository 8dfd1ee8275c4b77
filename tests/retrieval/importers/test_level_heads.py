"""Importing, distilling and exporting the architecture of GRID and RQ-VAE-Recommender."""

import json

import numpy as np
import pytest
import torch

import genrec_deploy
from genrec_deploy.retrieval.config import MlpEncoderConfig, RetrievalLimits
from genrec_deploy.retrieval.export import modules
from genrec_deploy.retrieval.importers import catalog_check
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.inference.signature import build_search_signature, make_input_builder
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from tests.conftest import SID_MLP_PP_PRESET, TEACHER_PRESET
from tests.retrieval.importers.level_head_support import ALL_CODES, CODES, LevelHeadModel
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    TINY_STUDENT_CONFIG,
    assert_same_responses,
    compute_beam_scores,
    list_table_tensors,
    run_cli,
    run_cli_expecting_error,
)

MAX_HISTORY = 4
REQUESTS = [
    {"history": ["3"], "user": "12"},
    {"history": ["40", "0", "17"], "user": -1},
    {"history": [str(row) for row in range(33)], "user": str(2**40 + 3)},
]
pytestmark = pytest.mark.xdist_group("level_heads")


def assert_matches_external(artifact, external, max_history=MAX_HISTORY, catalog_codes=CODES, **limits):
    expected_responses = [external.compute_response(request, max_history, catalog_codes) for request in REQUESTS]
    assert_same_responses(genrec_deploy.load(artifact, **limits).predict(REQUESTS), expected_responses, tolerance=1e-4)


def write_catalog(path, codes):
    path.write_text(json.dumps(dict(enumerate(np.asarray(codes).tolist()))))
    return path


@pytest.fixture(scope="module")
def external():
    return LevelHeadModel(mlp_layers=2, user_count=5)


@pytest.fixture(scope="module")
def grid_checkpoint(external, tmp_path_factory):
    """The imported `external`. A log.json is in the same directory."""
    directory = tmp_path_factory.mktemp("grid")
    run_cli(*external.save_files(directory, "grid"), "--max-history", MAX_HISTORY, "-o", directory / "teacher")
    sequences = {user: [(user + 7 * step) % len(CODES) for step in range(4 + user % 5)] for user in range(60)}
    (directory / "log.json").write_text(json.dumps(sequences))
    return directory / "teacher"


@pytest.mark.parametrize(("layout", "max_history"), [("grid", 29), ("rqvae-recommender", 20)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mlp_layers": 2, "user_count": 5},
        {"mlp_layers": 1, "user_count": 1},
        {"mlp_layers": 3, "has_separator": False},
    ],
    ids=str,
)
def test_scores_match_transformers_under_both_key_names(tmp_path, layout, max_history, options):
    external = LevelHeadModel(**options)
    result = run_cli(*external.save_files(tmp_path, layout), "-o", tmp_path / "teacher")
    assert_matches_external(tmp_path / "teacher", external, max_history)

    messages = " ".join(result.stderr.split())
    assert f"assuming a history of {max_history} items" in messages
    assert "from 0. For another first ID" in messages
    assert "max_distance = 128, feed_forward = relu, epsilon = 1e-06" in messages
    assert ("reads modulo 5" in messages) == (options.get("user_count") == 5)


def test_custom_layout_replaces_the_assumed_settings(tmp_path):
    external = LevelHeadModel(feed_forward_proj="silu", relative_attention_max_distance=20, layer_norm_epsilon=0.1)
    layout_path = tmp_path / "layout.toml"
    layout_path.write_text(
        'architecture = "grid"\nhistory = 9\nfirst_item = 0\nfeed_forward = "silu"\nmax_distance = 20\nepsilon = 0.1'
    )
    run_cli(*external.save_files(tmp_path, "grid"), "--layout", layout_path, "-o", tmp_path / "teacher")
    assert_matches_external(tmp_path / "teacher", external, max_history=9)


def test_user_id_that_is_not_an_integer_needs_a_users_file(external, grid_checkpoint, tmp_path):
    request = {"history": ["3"], "user": "alice"}
    assert genrec_deploy.load(grid_checkpoint).predict([request])[0]["defaulted"] == ["user"]

    (tmp_path / "users.json").write_text('{"alice": 12}')
    run_cli(*external.save_files(tmp_path, "grid"), "--users", tmp_path / "users.json", "-o", tmp_path / "teacher")
    expected_response = external.compute_response(request | {"user": 12}, MAX_HISTORY)
    assert_same_responses(genrec_deploy.load(tmp_path / "teacher").predict([request]), [expected_response])


@pytest.mark.parametrize(
    ("changes", "catalog_codes", "options", "expected_message"),
    [
        ({}, CODES, ["--layout", "plain"], "it has the keys of the rqvae-recommender layout"),
        ({}, CODES, ["--layout", "grid"], "it has the keys of the rqvae-recommender layout"),
        ({}, CODES, ["--codebook-size", 256], "7/7/7 codes, which differs from --codebook-size"),
        ({}, np.pad(CODES, ((0, 0), (0, 1))), [], "with only the first 3 codes of each item"),
        ({}, CODES + 1, [], "where the largest code is 6"),
        ({}, (CODES + 1) % 7, [], "are among those that the file stores"),
        ({"decoder_mlp.0.bias": torch.zeros(7)}, CODES, [], "unexpected tensors: decoder_mlp.0.bias"),
        ({"decoder_mlp.2.weight": torch.zeros(6, 22)}, CODES, [], "7/7/6 codes, but its embedding has 21"),
        ({"sep_token": torch.zeros(2, 22)}, CODES, [], "sep_token has the shape (2, 22), not (1, 22)"),
    ],
)
def test_inconsistent_input_is_rejected(external, tmp_path, changes, catalog_codes, options, expected_message):
    torch.save(external.build_state_dict("rqvae-recommender") | changes, tmp_path / "model.pt")
    catalog_path = write_catalog(tmp_path / "items.json", catalog_codes)
    arguments = ("import", tmp_path / "model.pt", "--catalog", catalog_path, *options, "-o", tmp_path / "teacher")
    assert expected_message in run_cli_expecting_error(*arguments)


@torch.no_grad()
def test_only_a_teacher_with_peaked_predictions_fails_the_catalog_check(tmp_path, monkeypatch):
    """Random weights match no catalog, so they are no evidence against one."""
    monkeypatch.setattr(catalog_check, "MIN_CATALOG_SIZE", len(CODES))
    monkeypatch.setattr(catalog_check, "MIN_GENERATED_ID_OVERLAP", 0.5)  # CODES has an eighth of all possible IDs
    external = LevelHeadModel()
    run_cli(*external.save_files(tmp_path, "grid"), "-o", tmp_path / "random")
    for head in external.heads:
        head.weight *= 10
    message = run_cli_expecting_error(*external.save_files(tmp_path, "grid"), "-o", tmp_path / "peaked")
    assert "less likely than random ones" in message


def test_teacher_bundle_matches_transformers_after_a_catalog_update(external, grid_checkpoint, export_bundle, tmp_path):
    bundle = export_bundle(grid_checkpoint, "onnx")
    assert_matches_external(bundle, external)

    new_codes = [codes for codes in ALL_CODES.tolist() if codes not in CODES.tolist()][::40]
    catalog_codes = np.concatenate([CODES, new_codes])
    run_cli(
        "catalog", bundle, "--catalog", write_catalog(tmp_path / "items.json", catalog_codes), "-o", tmp_path / "new"
    )
    assert_matches_external(tmp_path / "new", external, catalog_codes=catalog_codes)


def test_sid_mlp_pp_student_passes_verify(grid_checkpoint, export_bundle, tmp_path):
    (tmp_path / "preset.toml").write_text(SID_MLP_PP_PRESET)
    options = ("--data", grid_checkpoint.parent / "log.json", "--preset", tmp_path / "preset.toml", "--floor", 0)
    run_cli("distill", grid_checkpoint, *options, "--epochs", 1, "-o", tmp_path / "student")
    run_cli("verify", export_bundle(tmp_path / "student", "onnx"), *QUICK_VERIFY_OPTIONS)


def test_sid_mlp_pp_signature_holds_the_separators_of_a_full_batch(grid_checkpoint):
    teacher = genrec_deploy.load(grid_checkpoint)
    student_config = TINY_STUDENT_CONFIG.model_copy(update={"encoder": MlpEncoderConfig(layers=1, hidden=4)})
    config = build_student(teacher.module, student_config).config
    tokens, _ = teacher.encode_requests([["1"] * MAX_HISTORY] * 2, ["0"] * 2)
    last_role_tokens = make_input_builder(config, "cpu", "fp32")(tokens)[-1]
    signature = build_search_signature(config, RetrievalLimits(max_batch=2), teacher.trie)
    assert len(last_role_tokens) == 2 * (1 + 2 * MAX_HISTORY) <= signature.axes["last"].most


@pytest.mark.parametrize("scaled_parameter", ["up.weight", "up.bias", "middle.0.weight", "middle.0.bias", "down.bias"])
@torch.no_grad()
def test_fp16_rescaling_covers_biases_and_middle_layers(grid_checkpoint, monkeypatch, scaled_parameter):
    teacher = genrec_deploy.load(grid_checkpoint)
    for name, parameter in teacher.module.named_parameters():
        if name.endswith(scaled_parameter):
            parameter *= 3e5
    eager = EagerRetriever(teacher.module, teacher.assets, RetrievalLimits())
    tokens, _ = eager.encode_requests([["1", "2", "3"], []], ["1", "2"])
    inputs = [*map(torch.from_numpy, tokens.to_separate_rows()), *list_table_tensors(eager, tokens)]

    def compute_fp16_top_scores():
        search_module = modules.SearchModule(eager.module, eager.limits.beam, torch.float16, data_dependent=False)
        return search_module(*inputs)[1][:, 0].numpy()

    np.testing.assert_allclose(compute_fp16_top_scores(), compute_beam_scores(eager, tokens)[:, 0], atol=0.02)
    monkeypatch.setattr(modules, "rescale_for_fp16", lambda _: None)
    assert not np.isfinite(compute_fp16_top_scores()).any()


def test_warm_start_with_a_larger_codebook_keeps_the_separator_and_the_start(external, grid_checkpoint, tmp_path):
    (tmp_path / "preset.toml").write_text(TEACHER_PRESET.replace("learning_rate = 0.01", "learning_rate = 1e-9"))
    catalog_path = write_catalog(tmp_path / "items.json", [*CODES.tolist(), [0, 9, 0]])
    options = ("--data", grid_checkpoint.parent / "log.json", "--catalog", catalog_path, "--epochs", 1)
    run_cli("train", tmp_path / "preset.toml", "--from", grid_checkpoint, *options, "-o", tmp_path / "teacher")

    module = genrec_deploy.load(tmp_path / "teacher").module
    vocabulary = module.config.vocabulary
    assert vocabulary.codebooks == (7, 16, 7)
    special_embeddings = module.embedding.weight[[vocabulary.separator, vocabulary.start]]
    torch.testing.assert_close(special_embeddings, torch.cat([external.separator, external.start]))
