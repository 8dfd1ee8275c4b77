"""Tests of `init` and `import` for rankers."""

import json

import pytest
import torch
from safetensors.torch import load_file

import genrec_deploy
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from tests.support import copy_and_modify_artifact, make_weight_scaler, run_cli, run_cli_expecting_error

FEATURE_DESCRIPTION = {
    "labels": ["click"],
    "items": ["b", "a", 7],
    "features": {
        "age": {"kind": "profile", "edges": [18, 65]},
        "brand": {"kind": "item", "values": ["y", "x"], "by_item": ["x", None, "other"]},
    },
}


@pytest.fixture
def preset_path(data_directory):
    """The preset from which `ranker` was trained."""
    return data_directory / "ranker.toml"


def test_init_checkpoint_honors_max_history_and_round_trips_through_import(tmp_path):
    initialized = tmp_path / "initialized"
    run_cli("init", "sort-small", "--max-history", 4096, "-o", initialized)
    model = genrec_deploy.load(initialized)
    history = [str(item) for item in range(4096)]
    request = {"history": history, "candidates": ["0", "99999", "100000"]}
    (response,) = model.predict([request])
    assert list(response["scores"]) == ["click", "cart", "purchase"]
    assert response["items"] == request["candidates"]
    assert response["unknown"] == ["100000"]
    assert model.predict([request | {"history": history[99:]}]) != [response]

    imported = tmp_path / "imported"
    weights_path = initialized / "weights.safetensors"
    run_cli("import", weights_path, "--preset", "sort-small", "--max-history", 4096, "-o", imported)
    assert genrec_deploy.load(imported).predict([request]) == [response]


def test_state_dict_imports_with_the_features_of_a_checkpoint(preset_path, ranker, tmp_path):
    weights = load_file(ranker / "weights.safetensors")
    weights_path = tmp_path / "weights.pt"
    torch.save({f"module.{key}": tensor for key, tensor in weights.items()}, weights_path)
    imported = tmp_path / "imported"
    command = ("import", weights_path, "--preset", preset_path, "-o", imported)
    assert "Without --features" in run_cli_expecting_error(*command)

    run_cli(*command, "--features", ranker)
    original_model = genrec_deploy.load(ranker)
    (request,) = generate_requests(original_model, [(30, 9)])
    (expected_response,) = original_model.predict([request])
    assert genrec_deploy.load(imported).predict([request]) == [expected_response]

    expected_path = tmp_path / "expected.jsonl"
    checked_command = (*command, "--features", ranker, "--force", "--expected", expected_path)
    expected_path.write_text(json.dumps(request | expected_response))
    result = run_cli(*checked_command, "--json").json()
    assert result["expected"] == {"requests": 1, "worst_error": 0, "overlap": None}

    expected_path.write_text(json.dumps(request | {"scores": {"click": [0.5] * 9}}))
    assert "on line 1, a score differs by" in run_cli_expecting_error(*checked_command, code=4)


def test_lightning_checkpoint_imports_the_same_weights(preset_path, ranker, tmp_path):
    weights = load_file(ranker / "weights.safetensors")
    state_dict = {f"ranker._orig_mod.{key}": tensor for key, tensor in weights.items()}
    torch.save({"state_dict": state_dict, "hyper_parameters": {"data": tmp_path}}, tmp_path / "last.ckpt")
    run_cli(
        "import", tmp_path / "last.ckpt", "--preset", preset_path, "--features", ranker, "-o", tmp_path / "imported"
    )
    torch.testing.assert_close(load_file(tmp_path / "imported/weights.safetensors"), weights, rtol=0, atol=0)


def test_import_error_lists_missing_unexpected_and_misshapen_tensors(preset_path, ranker, tmp_path):
    weights = load_file(ranker / "weights.safetensors")
    weights["extra"] = torch.ones(1)
    weights["network.norm.weight"] = torch.ones(5)
    del weights["network.special"]
    del weights["network.unknown_item"]
    weights_path = tmp_path / "weights.pt"
    torch.save(weights, weights_path)

    options = ("--preset", preset_path, "--features", ranker, "-o", tmp_path / "imported")
    message = run_cli_expecting_error("import", weights_path, *options)
    assert "no tensor network.unknown_item, network.special" in message
    assert "unexpected tensors: extra" in message
    assert "network.norm.weight has the shape (5,), not (32,)" in message


def test_feature_description_gives_the_documented_row_order(preset_path, ranker, tmp_path):
    shapes = {
        "items": (4, 8),
        "features": (4 + 4 + 58 + 5, 8),  # the rows of brand, click, time and age
        "network.head.2.weight": (1, 16),
        "network.head.2.bias": (1,),
        "network.event.0.weight": (32, 32),
        "network.candidate.0.weight": (32, 16),
    }
    weights = load_file(ranker / "weights.safetensors") | {key: torch.randn(shape) for key, shape in shapes.items()}
    weights_path = tmp_path / "weights.pt"
    torch.save(weights, weights_path)
    features_path = tmp_path / "features.json"
    features_path.write_text(json.dumps(FEATURE_DESCRIPTION))
    imported = tmp_path / "imported"
    run_cli("import", weights_path, "--preset", preset_path, "--features", features_path, "-o", imported)

    tables = genrec_deploy.load(imported).tables
    item_rows = tables.item_rows[tables.ids.find_rows(["b", "a", "7", "new"])]
    assert item_rows.tolist() == [[1, 3], [2, 0], [3, 1], [0, 0]]  # each is [item embedding row, brand row]
    offsets = [(feature.name, feature.offset) for feature in tables.schema.features]
    assert offsets == [("brand", 0), ("click", 4), ("time", 8), ("age", 66)]


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "message"),
    [
        ('"a", 7', '"a", "a"', "twice"),
        ("[18, 65]", "[65, 18]", "must be strictly increasing"),
        (', "other"', "", "2 values for 3 items"),
    ],
)
def test_invalid_feature_description_is_rejected(ranker, tmp_path, valid_text, invalid_text, message):
    features_path = tmp_path / "features.json"
    features_path.write_text(json.dumps(FEATURE_DESCRIPTION).replace(valid_text, invalid_text))
    options = ("--preset", "sort-small", "--features", features_path, "-o", tmp_path / "imported")
    assert message in run_cli_expecting_error("import", ranker / "weights.safetensors", *options)


def test_import_with_data_rejects_a_ranker_that_is_no_better_than_chance(preset_path, ranker, impressions, tmp_path):
    options = ("--preset", preset_path, "--features", ranker, "--data", impressions)
    inverted = copy_and_modify_artifact(ranker, tmp_path / "inverted", make_weight_scaler("network.head.2.weight", -1))
    rejected = tmp_path / "rejected"
    message = run_cli_expecting_error("import", inverted / "weights.safetensors", *options, "-o", rejected, code=4)
    assert "not measurably better than chance" in message
    assert not rejected.exists()

    result = run_cli("import", ranker / "weights.safetensors", *options, "-o", tmp_path / "accepted")
    assert "AUC" in result.stdout
