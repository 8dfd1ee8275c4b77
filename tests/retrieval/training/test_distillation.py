"""Training a teacher and distilling a student: quality, quality gates and reproducibility."""

import json

import pytest

from genrec_deploy.artifacts.manifest import hash_file
from genrec_deploy.data.sequences import read_sequences
from genrec_deploy.data.source import DataSource
from tests.support import build_random_model, run_cli, run_cli_expecting_error, save_model


def evaluate_checkpoint(checkpoint, log_path, *options):
    return run_cli("evaluate", checkpoint, "--data", log_path, *options, "--json").json()


def read_retention(checkpoint):
    """Return the fraction of the teacher's NDCG@10 that a student's manifest records."""
    return run_cli("inspect", checkpoint, "--json").json()["origin"]["kept"]


def test_teacher_beats_popularity_and_student_retains_its_quality(teacher, student, log_path):
    teacher_metrics = evaluate_checkpoint(teacher, log_path)
    student_metrics = evaluate_checkpoint(student, log_path)
    assert teacher_metrics["ndcg@10"] > 3 * teacher_metrics["popularity"]["ndcg@10"]
    assert student_metrics["ndcg@10"] > 0.9 * teacher_metrics["ndcg@10"]


def test_checkpoint_records_the_retention_on_the_validation_split(teacher, student, log_path):
    teacher_ndcg = evaluate_checkpoint(teacher, log_path, "--split", "validation")["ndcg@10"]
    student_ndcg = evaluate_checkpoint(student, log_path, "--split", "validation")["ndcg@10"]
    assert read_retention(student) == pytest.approx(student_ndcg / teacher_ndcg, abs=1e-3)


def test_retention_below_the_floor_exits_4_and_keeps_the_checkpoint(data_directory, teacher, log_path, tmp_path):
    preset_path = tmp_path / "low-learning-rate.toml"
    preset_path.write_text((data_directory / "student.toml").read_text().replace("rate = 0.01", "rate = 1e-6"))
    options = ("--data", log_path, "--preset", preset_path, "--epochs", 1, "-o", tmp_path / "student")
    message = run_cli_expecting_error("distill", teacher, *options, code=4)
    assert "the floor is 85.0%" in message
    assert "export the teacher" in message
    assert read_retention(tmp_path / "student") < 0.85


def test_untrained_teacher_fails_the_gate_and_high_fan_out_is_reported(data_directory, tmp_path):
    codes = [(0, 0, code) for code in range(100)]
    teacher_path = save_model(tmp_path / "teacher", *build_random_model("teacher", codes, (1, 1, 100)))
    log_path = tmp_path / "log.json"
    log_path.write_text(json.dumps({user: [user, 1, 1, 1, 1] for user in range(50)}))
    options = ("--data", log_path, "--preset", data_directory / "student.toml", "--epochs", 1)
    stderr = run_cli("distill", teacher_path, *options, "-o", tmp_path / "student", code=4).stderr
    assert "no better than popularity" in stderr
    assert "level 3 has a mean fan-out of 100" in stderr
    assert "export the teacher" not in stderr


@pytest.mark.parametrize("command", ["train", "distill"])
def test_weights_depend_on_the_seed_and_not_on_the_test_targets(data_directory, teacher, log_path, tmp_path, command):
    log = read_sequences(DataSource(log_path))
    events = iter(log.events)
    sequences = [[log.items[next(events)] for _ in range(length)] for length in log.lengths[:200]]
    model_arguments = {
        "train": (data_directory / "teacher.toml", "--catalog", data_directory / "catalog.json"),
        "distill": (teacher, "--preset", data_directory / "student.toml", "--floor", 0),
    }[command]

    def train_and_hash_weights(name, user_sequences, seed):
        data_path = tmp_path / f"{name}.json"
        data_path.write_text(json.dumps(dict(enumerate(user_sequences))))
        run_cli(command, *model_arguments, "--data", data_path, "--epochs", 2, "--seed", seed, "-o", tmp_path / name)
        return hash_file(tmp_path / name / "weights.safetensors")

    original_hash = train_and_hash_weights("original", sequences, seed=0)
    with_other_targets = [[*sequence[:-1], "0"] for sequence in sequences]
    assert train_and_hash_weights("other targets", with_other_targets, seed=0) == original_hash
    assert train_and_hash_weights("other seed", sequences, seed=1) != original_hash


def test_student_is_rejected_as_a_teacher(student, log_path, tmp_path):
    message = run_cli_expecting_error("distill", student, "--data", log_path, "-o", tmp_path / "student")
    assert "Give a TIGER teacher" in message
