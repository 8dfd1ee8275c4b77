"""Importing a decoder-only language model as a teacher, and distilling and exporting it."""

import json
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import genrec_deploy
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from tests.retrieval.language_model_support import (
    CATALOG,
    PROMPT,
    build_import_command,
    list_code_tokens,
    save_language_model,
)
from tests.support import QUICK_VERIFY_OPTIONS, ROOT, assert_same_responses, run_cli, run_cli_expecting_error


def format_item(item):
    return "".join(list_code_tokens(item))


@torch.no_grad()
def compute_expected_response(model, tokenizer, prompt, history):
    """Score every catalog item with transformers, and return the top 10 as a response."""
    prompt_text = prompt.replace("{history}", ", ".join(map(format_item, history)))
    prompt_tokens = tokenizer(prompt_text)["input_ids"]
    tokens = torch.tensor([prompt_tokens + tokenizer(format_item(item))["input_ids"] for item in CATALOG])
    log_probs = model(tokens).logits[:, -4:-1].log_softmax(2)  # the positions that predict the item's 3 codes
    item_scores = log_probs.gather(2, tokens[:, -3:, None]).sum((1, 2))
    top_scores, top_rows = item_scores.topk(10)
    return {"items": [f"item{row}" for row in top_rows.tolist()], "scores": top_scores.tolist()}


def assert_bundle_verifies(bundle):
    assert run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()["passed"]


@pytest.mark.parametrize(
    ("model_type", "prompt"), [("llama", PROMPT), ("gpt_neox", PROMPT), ("gpt2", "they {history}")]
)
def test_teacher_scores_match_transformers(tmp_path, model_type, prompt):
    max_history = 5
    model, tokenizer = save_language_model(tmp_path, model_type)
    run_cli(*build_import_command(tmp_path, prompt), "--max-history", max_history)
    requests = [{"history": list(CATALOG)[:length]} for length in (0, 1, 9)]
    expected_responses = [
        compute_expected_response(model, tokenizer, prompt, request["history"][-max_history:]) for request in requests
    ]

    teacher = genrec_deploy.load(tmp_path / "teacher")
    assert_same_responses(teacher.predict(requests), expected_responses)
    rescored = teacher.rescore_items(requests, [response["items"] for response in expected_responses])
    for scores_by_item, expected in zip(rescored, expected_responses, strict=True):
        assert list(scores_by_item.values()) == pytest.approx(expected["scores"], abs=1e-4)


def test_teacher_exports_and_verifies(tmp_path, export_bundle):
    save_language_model(tmp_path, num_hidden_layers=2)  # the export traces every layer once per level
    run_cli(*build_import_command(tmp_path), "--max-history", 4)
    assert_bundle_verifies(export_bundle(tmp_path / "teacher", "onnx", "--beam", 10))


def test_student_exports_and_verifies(lm_student_checkpoint, export_bundle):
    assert_bundle_verifies(export_bundle(lm_student_checkpoint, "onnx", "--beam", 10))


@torch.no_grad()
def test_student_encoder_states_match_those_of_distillation(lm_student_checkpoint):
    teacher = genrec_deploy.load(lm_student_checkpoint.parent / "teacher")
    student = genrec_deploy.load(lm_student_checkpoint)
    encoded, _ = student.encode_requests([[], ["item1", "item7"]], ["", ""])
    tokens, attention_mask = map(torch.from_numpy, encoded.to_padded())
    target_codes = torch.zeros(2, 3).long()

    (training_states, training_mask), _ = teacher.module.compute_distillation_targets(
        tokens, attention_mask, target_codes, student.module.config.student
    )
    inference_states, inference_mask = student.module.encode(tokens, attention_mask)

    assert inference_mask.sum(1).tolist() == [1, 7]
    assert torch.equal(inference_mask, training_mask)
    torch.testing.assert_close(inference_states[inference_mask], training_states[training_mask])


def test_sid_mlp_pp_preset_is_rejected(lm_student_checkpoint, tmp_path):
    """Sid-Mlp++ replaces the teacher's encoder, and a language model has none."""
    directory = lm_student_checkpoint.parent
    options = ("--data", directory / "log.json", "--preset", "sid-mlp-pp", "-o", tmp_path / "student")
    message = run_cli_expecting_error("distill", directory / "teacher", *options)
    assert "has no encoder. Use --preset sid-mlp" in message


def test_remote_code_is_never_run(tmp_path):
    save_language_model(tmp_path)
    marker_path = tmp_path / "executed"
    (tmp_path / "lm/custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    config_path = tmp_path / "lm/config.json"
    config = json.loads(config_path.read_text())
    config["auto_map"] = {
        "AutoConfig": "custom.Config",
        "AutoModelForCausalLM": "custom.Model",
        "AutoModel": "custom.Model",
    }

    config_path.write_text(json.dumps(config | {"model_type": "custom"}))
    assert "Remote code is never run" in run_cli_expecting_error(*build_import_command(tmp_path))

    # With a built-in model_type, the import succeeds and discards auto_map.
    config_path.write_text(json.dumps(config))
    run_cli(*build_import_command(tmp_path))
    genrec_deploy.load(tmp_path / "teacher")
    assert not marker_path.exists()
    assert "custom.Model" not in (tmp_path / "teacher/manifest.json").read_text()


def test_model_with_logit_softcapping_is_rejected(tmp_path):
    save_language_model(tmp_path, "gemma2")
    assert "from that of transformers" in run_cli_expecting_error(*build_import_command(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "config_overrides", "expected_message"),
    [
        ("qwen3_moe", {}, "its qwen3_moe layers do not convert"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 'with rope_type "dynamic"'),
    ],
)
def test_model_that_cannot_be_exported_is_rejected(tmp_path, model_type, config_overrides, expected_message):
    save_language_model(tmp_path, model_type, num_hidden_layers=1, **config_overrides)
    assert f"cannot be exported: {expected_message}" in run_cli_expecting_error(*build_import_command(tmp_path))
    assert not (tmp_path / "teacher").exists()


def test_unlisted_architecture_with_wrapper_prefixes_imports(tmp_path):
    model, tokenizer = save_language_model(tmp_path, "mistral", num_hidden_layers=1)
    weights_path = tmp_path / "lm/model.safetensors"
    tensors = {
        "_orig_mod." + key.replace(".mlp.", ".mlp._orig_mod."): tensor.clone()
        for key, tensor in load_file(weights_path).items()
    }
    save_file(tensors, weights_path)
    run_cli(*build_import_command(tmp_path))
    responses = genrec_deploy.load(tmp_path / "teacher").predict([{"history": ["item3"]}])
    assert_same_responses(responses, [compute_expected_response(model, tokenizer, PROMPT, ["item3"])])


def test_adapter_beside_base_weights_is_rejected(tmp_path):
    save_language_model(tmp_path)
    (tmp_path / "lm/adapter_config.json").write_text("{}")
    assert "unmerged adapter" in run_cli_expecting_error(*build_import_command(tmp_path))


def test_missing_prompt_or_placeholder_is_rejected(tmp_path):
    save_language_model(tmp_path)
    assert "needs {history} once" in run_cli_expecting_error(*build_import_command(tmp_path, "they bought"))
    options = ("--catalog", tmp_path / "items.json", "-o", tmp_path / "teacher")
    assert "pass its --prompt" in run_cli_expecting_error("import", tmp_path / "lm", *options)


def test_history_longer_than_the_context_is_rejected(tmp_path):
    save_language_model(tmp_path, "gpt2")
    message = run_cli_expecting_error(*build_import_command(tmp_path), "--max-history", 300)
    assert "attends to at most 1,024" in message


def test_missing_transformers_error_names_the_extra(tmp_path, monkeypatch):
    save_language_model(tmp_path, "gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert ".[language]" in run_cli_expecting_error(*build_import_command(tmp_path), code=3)


def test_fine_tuning_example_writes_an_importable_model(tmp_path, monkeypatch, download_model):
    _, catalog_path = write_synthetic_log(tmp_path, user_count=1, item_count=30, seed=0)
    # The shortest histories that the example trains on and has to pad, because bf16 training on a CPU is slow.
    events = [f"user{length},{length + time},{time}" for length in (4, 5) for time in range(length)]
    log_path = tmp_path / "short_log.csv"
    log_path.write_text("\n".join(["user,item,time", *events]))
    pretrained_directory = download_model("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")
    tuned_directory = tmp_path / "tuned"
    arguments = [log_path, catalog_path, tuned_directory, "--model", pretrained_directory, "--steps", 2, "--batch", 2]
    monkeypatch.setattr(sys, "argv", ["tune_language_model.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/tune_language_model.py"))

    prompt_options = ("--prompt-file", tuned_directory / "prompt.txt", "--separator", ",", "--max-history", 4)
    command = ("import", tuned_directory, "--catalog", catalog_path, *prompt_options, "-o", tmp_path / "teacher")
    result = run_cli(*command, "--json").json()
    assert result["model"] == "language-model"
    assert result["megabytes"] > 300
