"""An imported T5 directory scores as `from_pretrained` loads it, or is rejected."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import genrec_deploy
from genrec_deploy.retrieval.importers import t5_transformers
from tests.retrieval.importers.layout_support import CODES, T5_SIZES, PlainTeacher, save_json_catalog
from tests.support import assert_same_responses, perturb_parameters, run_cli, run_cli_expecting_error

LAYOUT = 'input = ["codes"]\nfirst_code = 1\n'


def save_t5(directory, model_type="t5", seed=0, shard_size="1GB"):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=1030, **T5_SIZES)
    model = perturb_parameters(transformers.AutoModelForSeq2SeqLM.from_config(config))
    model.save_pretrained(directory, max_shard_size=shard_size)


def update_config(directory, **changes):
    """Apply `changes` to config.json. None removes a key."""
    config = json.loads((directory / "config.json").read_text()) | changes
    (directory / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))


def build_import_command(model_path, directory, layout=LAYOUT):
    (directory / "layout.toml").write_text(layout)
    options = ("--layout", directory / "layout.toml", "--catalog", save_json_catalog(directory))
    return "import", model_path, *options, "-o", directory / "teacher"


def assert_matches_pretrained(checkpoint, model_directory):
    external = PlainTeacher()
    external.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_directory).eval()
    external.start_token = getattr(external.model.config, "decoder_start_token_id", None) or 0
    external.get_item_id = "item{}".format
    rows = [3, 17]
    responses = genrec_deploy.load(checkpoint, beam=len(CODES)).predict([external.build_request("ann", rows)])
    assert_same_responses(responses, [external.compute_top_items("ann", rows)], tolerance=1e-3)


@pytest.mark.parametrize(
    ("model_type", "config_changes"),
    [
        ("mt5", {}),
        ("t5", {"dense_act_fn": "silu"}),
        ("t5", {"decoder_start_token_id": 1027}),
        ("t5", {"scale_decoder_outputs": False}),
        ("t5", {"scale_decoder_outputs": None, "tie_word_embeddings": False}),
        ("t5", {"scale_decoder_outputs": None, "tie_word_embeddings": None, "layer_norm_epsilon": None}),
    ],
)
def test_config_determines_the_scores(tmp_path, model_type, config_changes):
    save_t5(tmp_path / "t5", model_type)
    update_config(tmp_path / "t5", **config_changes)
    run_cli(*build_import_command(tmp_path / "t5", tmp_path, LAYOUT + "tied = false\nepsilon = 0.5"))
    assert_matches_pretrained(tmp_path / "teacher", tmp_path / "t5")


@pytest.mark.parametrize(
    ("model_type", "config_changes", "expected_message"),
    [
        ("t5", {"num_layers": 1}, "num_layers 1, but the weights have 2"),
        ("t5", {"decoder_start_token_id": 1027}, "but the layout has start = 0"),
        ("t5", {"transformers_weights": "../model.safetensors"}, "which is not a file in"),
        ("mt5", {"dense_act_fn": "gelu"}, 'Set it to "gelu_new"'),
        ("mt5", {"transformers_version": "4.44.0", "tie_word_embeddings": True}, 'set "model_type" to "t5"'),
    ],
)
def test_inconsistent_config_is_rejected(tmp_path, model_type, config_changes, expected_message):
    save_t5(tmp_path / "t5", model_type)
    update_config(tmp_path / "t5", **config_changes)
    assert expected_message in run_cli_expecting_error(
        *build_import_command(tmp_path / "t5", tmp_path, LAYOUT + "start = 0")
    )


def test_only_shards_in_the_index_are_read(tmp_path):
    model_directory = tmp_path / "t5"
    save_t5(model_directory, seed=1, shard_size="10KB")
    save_t5(tmp_path / "current", shard_size="30KB")
    shutil.copytree(tmp_path / "current", model_directory, dirs_exist_ok=True)
    command = (*build_import_command(model_directory, tmp_path), "--force")
    run_cli(*command)
    assert_matches_pretrained(tmp_path / "teacher", tmp_path / "current")

    first_shard, second_shard, *_ = sorted(path.name for path in (tmp_path / "current").glob("*.safetensors"))
    shutil.copy(model_directory / first_shard, model_directory / second_shard)
    assert "in two shards" in run_cli_expecting_error(*command)
    (model_directory / second_shard).unlink()
    assert f"lists '{second_shard}'" in run_cli_expecting_error(*command)
    (model_directory / "model.safetensors.index.json").unlink()
    assert "no .index.json file" in run_cli_expecting_error(*command)


def test_weights_file_named_in_the_config_is_read(tmp_path):
    save_t5(tmp_path / "t5", seed=1)
    save_t5(tmp_path / "current")
    shutil.copy(tmp_path / "current/model.safetensors", tmp_path / "t5/best.safetensors")
    update_config(tmp_path / "t5", transformers_weights="best.safetensors")
    run_cli(*build_import_command(tmp_path / "t5", tmp_path))
    assert_matches_pretrained(tmp_path / "teacher", tmp_path / "current")


def test_directory_with_wrapper_prefixes_imports(tmp_path):
    save_t5(tmp_path / "clean")
    shutil.copytree(tmp_path / "clean", tmp_path / "t5")
    tensors = load_file(tmp_path / "clean/model.safetensors")
    save_file({f"_orig_mod.{key}": tensor for key, tensor in tensors.items()}, tmp_path / "t5/model.safetensors")
    run_cli(*build_import_command(tmp_path / "t5", tmp_path))
    assert_matches_pretrained(tmp_path / "teacher", tmp_path / "clean")


def test_adapter_beside_base_weights_is_rejected(tmp_path):
    save_t5(tmp_path / "t5")
    (tmp_path / "t5/adapter_config.json").write_text("{}")
    assert "unmerged adapter" in run_cli_expecting_error(*build_import_command(tmp_path / "t5", tmp_path))


@pytest.mark.parametrize("model_name", ["t5", "t5/model.safetensors"])
def test_score_comparison_rejects_a_wrong_conversion(tmp_path, monkeypatch, model_name):
    save_t5(tmp_path / "t5")
    monkeypatch.setattr(t5_transformers, "_get_feed_forward_kind", lambda *_: "silu")
    assert "from that of transformers" in run_cli_expecting_error(
        *build_import_command(tmp_path / model_name, tmp_path)
    )
    assert not (tmp_path / "teacher").exists()


def test_directory_imports_without_transformers(tmp_path, monkeypatch):
    save_t5(tmp_path / "t5", "mt5")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        run_cli(*build_import_command(tmp_path / "t5", tmp_path))
    assert_matches_pretrained(tmp_path / "teacher", tmp_path / "t5")
