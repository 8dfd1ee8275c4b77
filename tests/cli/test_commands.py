"""The output of `evaluate`, `inspect` and `doctor`, and the errors for invalid arguments."""

from genrec_deploy.targets.onnx import target as onnx_target
from tests.support import requires_no_gpu, run_cli, run_cli_expecting_error


def test_evaluate_reports_whether_seen_items_were_excluded(bundle, log_path):
    command = ("evaluate", bundle, "--data", log_path)
    assert "seen items included" in run_cli(*command).stdout
    metrics_with_seen = run_cli(*command, "--json").json()
    metrics_without_seen = run_cli(*command, "--json", "--exclude-seen").json()
    assert metrics_without_seen["exclude_seen"]
    assert metrics_without_seen["recall@10"] != metrics_with_seen["recall@10"]


def test_inspect_describes_a_catalog_a_checkpoint_and_a_bundle(data_directory, student, bundle):
    catalog_path = data_directory / "catalog.json"
    assert "700 items" in run_cli("inspect", catalog_path).stdout
    assert "a sid-mlp checkpoint" in run_cli("inspect", student).stdout
    assert "a sid-mlp bundle for onnx (fp32, cpu)" in run_cli("inspect", bundle).stdout

    catalog_json = run_cli("inspect", catalog_path, "--json").json()
    checkpoint_json = run_cli("inspect", student, "--json").json()
    bundle_json = run_cli("inspect", bundle, "--json").json()
    assert catalog_json["catalogue"] == checkpoint_json["catalogue"] == bundle_json["catalogue"]
    assert bundle_json["checkpoint"]["sha256"] == checkpoint_json["sha256"]


@requires_no_gpu
def test_doctor_lists_the_cpu_targets_and_a_reason_for_each_other_target():
    rows = run_cli("doctor", "--json").json()["targets"]
    assert [(row["target"], row["device"]) for row in rows if row["run"]] == [("aoti", "cpu"), ("onnx", "cpu")]
    assert all(row["reason"] for row in rows if not row["run"])


def test_doctor_reports_conflicting_onnxruntime_distributions(monkeypatch):
    monkeypatch.setattr(onnx_target, "distributions", lambda name: [name])
    assert "overwrite each other" in run_cli("doctor").stdout


def test_invalid_paths_and_names_are_input_errors(data_directory, student, bundle, log_path, tmp_path):
    output_options = ("-o", tmp_path / "output")
    data_options = ("--data", log_path, "--catalog", data_directory / "catalog.json")
    misspelled_preset = tmp_path / "preset.toml"
    misspelled_preset.write_text((data_directory / "teacher.toml").read_text().replace("epochs", "epocs"))
    import_command = ("import", log_path, *output_options)
    evaluate_command = ("evaluate", bundle, "--data", log_path)
    commands_by_message = {
        "missing does not exist": ("inspect", tmp_path / "missing"),
        "missing.csv: No such file": ("evaluate", bundle, "--data", tmp_path / "missing.csv"),
        "is not a checkpoint or a bundle": ("evaluate", log_path, "--data", log_path),
        "is a checkpoint. Pass a bundle": ("verify", student),
        "is a bundle. Pass a checkpoint": ("export", bundle, "--target", "onnx", *output_options),
        'Did you mean "tiger-base"': ("train", "tiger-bse", *data_options, *output_options),
        "training.epocs: unknown key": ("train", misspelled_preset, *data_options, *output_options),
        "already exists": ("train", "tiger-base", *data_options, "-o", tmp_path),
        "--catalog for a T5 teacher, --teacher": import_command,
        "is neither a built-in layout": (*import_command, "--catalog", log_path, "--layout", "other"),
        "ROLE=NAME": (*evaluate_command, "--column", "user"),
        '"usr" is not a role': (*evaluate_command, "--column", "usr=user"),
    }
    for expected_message, command in commands_by_message.items():
        assert expected_message in run_cli_expecting_error(*command)


def test_nan_threshold_is_a_usage_error(bundle):
    assert "above 0" in run_cli("verify", bundle, "--min-speedup", "nan", code=2).stderr
