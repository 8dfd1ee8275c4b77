"""Sid-Mlp++, which replaces the teacher's encoder with an MLP."""

import torch

import genrec_deploy
from tests.support import QUICK_VERIFY_OPTIONS, run_cli, run_cli_expecting_error


def test_student_retains_the_teachers_quality(sid_mlp_pp_checkpoint):
    origin = run_cli("inspect", sid_mlp_pp_checkpoint, "--json").json()["origin"]
    assert origin["kept"] > 0.85


def test_encoder_fits_the_teachers_states_without_attention(teacher, sid_mlp_pp_checkpoint):
    student_model = genrec_deploy.load(sid_mlp_pp_checkpoint)
    teacher_model = genrec_deploy.load(teacher)
    tokens = student_model.encode_requests([["1", "2", "3"], ["9"]], ["", ""])[0]
    token_ids, valid_mask = map(torch.from_numpy, tokens.to_padded())

    student_states = student_model.module.encode(token_ids, valid_mask)[0][valid_mask]
    teacher_states = teacher_model.module.encode(token_ids, valid_mask)[0][valid_mask]
    mean_squared_error = (student_states - teacher_states).square().mean()
    assert mean_squared_error < teacher_states.var(0).mean() / 2

    assert any("attention" in name for name in teacher_model.module.encoder.state_dict())
    assert not any("attention" in name for name in student_model.module.state_dict())


def test_onnx_bundle_passes_verification(sid_mlp_pp_checkpoint, export_bundle, log_path):
    bundle = export_bundle(sid_mlp_pp_checkpoint, "onnx")
    report = run_cli("verify", bundle, "--data", log_path, *QUICK_VERIFY_OPTIONS, "--json").json()
    assert report["passed"]


def test_preset_with_an_encoder_requires_encoder_training(data_directory, teacher, log_path, tmp_path):
    preset_path = tmp_path / "incomplete.toml"
    preset_path.write_text((data_directory / "sid-mlp-pp.toml").read_text().partition("encoder_training")[0])
    options = ("--data", log_path, "--preset", preset_path, "-o", tmp_path / "student")
    assert "[encoder_training] go together" in run_cli_expecting_error("distill", teacher, *options)
