"""Importing a T5 teacher in the default layout, and rejecting malformed weights and mismatched catalogs."""

import argparse
import json
import os
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import genrec_deploy
from genrec_deploy.artifacts.manifest import hash_file
from tests.retrieval.importers.genrec_support import (
    CATALOG,
    CODEBOOK_OPTIONS,
    CODEBOOK_SIZES,
    WIDTH,
    build_external_t5,
    build_import_command,
    build_student_checkpoint,
    build_teacher_state_dict,
    save_teacher,
    tokenize_history,
    tokenize_items,
)
from tests.support import run_cli, run_cli_expecting_error

FINAL_NORM_KEY = "t5.decoder.final_layer_norm.weight"


@pytest.fixture
def t5(tmp_path):
    """An external T5, which is saved in `tmp_path` with its catalog."""
    model = build_external_t5()
    save_teacher(tmp_path, model)
    return model


@torch.no_grad()
def compute_expected_score(t5, history, item, user_index=0):
    """Return the log-probability that transformers gives `item` after `history`."""
    input_tokens = tokenize_history(t5, history, user_index)
    target_tokens = tokenize_items([item])
    decoder_tokens = torch.tensor([0, *target_tokens[:-1]])
    logits = t5(input_ids=input_tokens[None], decoder_input_ids=decoder_tokens[None]).logits[0]
    return logits.log_softmax(-1)[range(len(target_tokens)), target_tokens].sum().item()


def save_with_pickle(contents, path):
    path.write_bytes(pickle.dumps(contents))


def test_teacher_scores_match_transformers(t5, tmp_path):
    max_history = 60  # long enough to exceed the last bucket of relative positions
    run_cli(*build_import_command(tmp_path), "--max-history", max_history)
    histories = [[], ["item3"], [f"item{i * 3 % 40}" for i in range(max_history)]]
    responses = genrec_deploy.load(tmp_path / "teacher").predict([{"history": history} for history in histories])
    for history, response in zip(histories, responses, strict=True):
        expected_scores = [compute_expected_score(t5, history, item) for item in response["items"]]
        assert len(expected_scores) == 10
        assert response["scores"] == pytest.approx(expected_scores, abs=1e-4)


def test_safetensors_file_with_ddp_prefix_imports_the_same_weights(t5, tmp_path):
    weights_path = tmp_path / "teacher/weights.safetensors"
    run_cli(*build_import_command(tmp_path))
    expected_hash = hash_file(weights_path)

    state_dict = {f"module.{key}": tensor for key, tensor in build_teacher_state_dict(t5).items()}
    save_file(state_dict, tmp_path / "teacher.safetensors")
    run_cli(*build_import_command(tmp_path, "teacher.safetensors"), "--force")
    assert hash_file(weights_path) == expected_hash


def test_lightning_checkpoint_of_a_compiled_model_imports_the_same_weights(t5, tmp_path):
    weights_path = tmp_path / "teacher/weights.safetensors"
    run_cli(*build_import_command(tmp_path))
    expected_hash = hash_file(weights_path)

    state_dict = {f"model.t5._orig_mod.{key}": tensor for key, tensor in t5.state_dict().items()}
    metadata = {"hyper_parameters": argparse.Namespace(seed=0), "best_ndcg": np.float32(0.1), "model_type": "tiger"}
    torch.save({"state_dict": state_dict} | metadata, tmp_path / "last.ckpt")
    run_cli(*build_import_command(tmp_path, "last.ckpt"), "--layout", "genrec", "--force")
    assert hash_file(weights_path) == expected_hash


def test_users_file_maps_users_to_user_tokens(tmp_path):
    t5 = build_external_t5(user_token_count=4)
    save_teacher(tmp_path, t5)
    message = run_cli_expecting_error(*build_import_command(tmp_path))
    assert "If it has 4 user tokens, pass its user2id file as --users" in message

    users_path = tmp_path / "id_mapping.json"
    users_path.write_text(json.dumps({"user2id": {"[PAD]": 0, "ann": 1, "bo": 7}, "item2id": {}}))
    run_cli(*build_import_command(tmp_path), "--users", users_path)
    user_indices = {"ann": 1, "bo": 7 % 4, "unknown": 0, None: 0}
    requests = [{"history": ["item1"], "user": user} for user in user_indices]
    responses = genrec_deploy.load(tmp_path / "teacher").predict(requests)
    for user_index, response in zip(user_indices.values(), responses, strict=True):
        expected_score = compute_expected_score(t5, ["item1"], response["items"][0], user_index)
        assert response["scores"][0] == pytest.approx(expected_score, abs=1e-4)
    assert [response.get("defaulted") for response in responses] == [None, None, ["user"], ["user"]]


@pytest.mark.parametrize(
    ("modify_state_dict", "expected_message"),
    [
        (lambda state: state | {"t5.lm_head.weight": torch.randn(15, WIDTH)}, "differs from the shared embedding"),
        (lambda state: state | {FINAL_NORM_KEY: torch.full((WIDTH,), torch.nan)}, "holds NaN"),
        (lambda state: state | {FINAL_NORM_KEY: torch.ones(5)}, "has the shape (5,)"),
        (lambda state: state | {"adapter.weight": torch.ones(5)}, "adapter.weight"),
        (
            lambda state: {key.replace("t5.", "model."): tensor for key, tensor in state.items()},
            "Its keys match ctlab and plain",
        ),
        (lambda _: build_student_checkpoint(build_external_t5()), "is a student"),
        (lambda _: [1, 2], "holds a list"),
    ],
)
def test_invalid_state_dict_is_rejected(t5, tmp_path, modify_state_dict, expected_message):
    torch.save(modify_state_dict(build_teacher_state_dict(t5)), tmp_path / "teacher.pth")
    assert expected_message in run_cli_expecting_error(*build_import_command(tmp_path))
    assert not (tmp_path / "teacher").exists()


@pytest.mark.usefixtures("t5")
@pytest.mark.parametrize("size_fraction", [0, 0.001, 0.5, 0.999])
def test_truncated_file_is_rejected(tmp_path, size_fraction):
    weights_path = tmp_path / "teacher.pth"
    contents = weights_path.read_bytes()
    weights_path.write_bytes(contents[: int(len(contents) * size_fraction)])
    assert "teacher.pth is truncated" in run_cli_expecting_error(*build_import_command(tmp_path))


@pytest.mark.usefixtures("t5")
@pytest.mark.parametrize("save_contents", [torch.save, save_with_pickle])
def test_pickle_with_code_is_rejected_without_running_it(tmp_path, save_contents):
    marker_path = tmp_path / "executed"

    class MkdirPayload:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    save_contents({"t5.shared.weight": MkdirPayload()}, tmp_path / "teacher.pth")
    assert "pickle that holds code" in run_cli_expecting_error(*build_import_command(tmp_path))
    assert not marker_path.exists()


@pytest.mark.usefixtures("t5")
@pytest.mark.parametrize(
    ("catalog", "codebook_options", "expected_message"),
    [
        (CATALOG | {"extra": [0, 3, 0]}, CODEBOOK_OPTIONS, "item 'extra' has the code 3 at level 2"),
        ({"a": [0, 0]}, ("--codebook-size", 4), "imply 11 tokens, but the teacher has 15"),
        (CATALOG, (), "imply 771 tokens, but the teacher has 15"),
    ],
)
def test_mismatched_catalog_is_rejected(tmp_path, catalog, codebook_options, expected_message):
    (tmp_path / "items.sem_ids").write_text(json.dumps(catalog))
    message = run_cli_expecting_error(*build_import_command(tmp_path, codebook_options=codebook_options))
    assert "items.sem_ids does not match" in message
    assert expected_message in message


@pytest.mark.usefixtures("t5")
def test_untrained_teacher_passes_the_catalog_check(tmp_path):
    """The catalog is large enough to be checked, but random weights are no evidence of a mismatch."""
    codes = np.random.default_rng(0).integers(CODEBOOK_SIZES, size=(2000, 3)).tolist()
    (tmp_path / "items.sem_ids").write_text(json.dumps(dict(enumerate(codes))))
    assert run_cli(*build_import_command(tmp_path), "--json").json()["model"] == "tiger"
