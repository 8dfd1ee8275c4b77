"""Incremental training: a warm start from a checkpoint (--from), and a split at a cutoff time (--split-at)."""

import json

import numpy as np
import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import genrec_deploy
from genrec_deploy.artifacts.manifest import hash_file, open_checkpoint
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.retrieval.data.synthetic_data import START_TIMESTAMP
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.retrieval.training.warm_start import warm_start_teacher
from tests.support import perturb_parameters, run_cli, run_cli_expecting_error

CUTOFF_TIME = START_TIMESTAMP + 5 * 3600
T5_TEXT_TOKEN_COUNT = 32100


def evaluate_checkpoint(checkpoint, log_path, *options):
    return run_cli("evaluate", checkpoint, "--data", log_path, *options, "--json").json()


def import_letter_teacher(directory):
    """Import a random T5 in LETTER's layout, and return its checkpoint and its item IDs.

    That layout has tokens only for the codes that the catalog uses.
    """
    codes = np.random.default_rng(0).integers((5, 12, 256, 3), size=(60, 4)) * (50, 20, 1, 1)
    catalog = {
        f"item{row}": [f"<{letter}_{code}>" for letter, code in zip("abcd", item_codes, strict=True)]
        for row, item_codes in enumerate(codes)
    }
    catalog_path = directory / "catalog.json"
    catalog_path.write_text(json.dumps(catalog))
    token_names = sorted({name for names in catalog.values() for name in names})
    added_tokens = [{"id": token, "content": name} for token, name in enumerate(token_names, T5_TEXT_TOKEN_COUNT)]

    torch.manual_seed(0)
    sizes = {"d_model": 18, "d_ff": 29, "d_kv": 5, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 3}
    config = T5Config(vocab_size=T5_TEXT_TOKEN_COUNT + len(added_tokens), tie_word_embeddings=True, **sizes)
    perturb_parameters(T5ForConditionalGeneration(config)).save_pretrained(directory / "t5")
    (directory / "t5/tokenizer.json").write_text(json.dumps({"added_tokens": added_tokens}))

    checkpoint = directory / "teacher"
    run_cli("import", directory / "t5", "--catalog", catalog_path, "--layout", "letter", "-o", checkpoint)
    return checkpoint, list(catalog)


def test_warm_started_teacher_and_student_learn_a_new_item(data_directory, teacher, student, log_path, tmp_path):
    # The new item has codes outside the teacher's codebooks, and follows item 5 for 200 new users.
    known_codes = json.loads((data_directory / "catalog.json").read_text())
    new_catalog_path = tmp_path / "new-catalog.json"
    new_catalog_path.write_text(json.dumps({"5": known_codes["5"], "new": [40, 1, 1, 9]}))
    new_rows = [
        f"n{user},{item},{START_TIMESTAMP + position}\n"
        for user in range(200)
        for position, item in enumerate([5, "new", 5, "new", 5])
    ]
    new_log_path = tmp_path / "new-log.csv"
    new_log_path.write_text(log_path.read_text() + "".join(new_rows))

    new_teacher = tmp_path / "teacher"
    train_options = ("--data", new_log_path, "--catalog", new_catalog_path, "--from", teacher)
    run_cli("train", data_directory / "teacher.toml", *train_options, "-o", new_teacher)
    new_student = tmp_path / "student"
    distill_options = ("--data", new_log_path, "--preset", data_directory / "student.toml", "--from", student)
    run_cli("distill", new_teacher, *distill_options, "-o", new_student)

    previous_ndcg = evaluate_checkpoint(teacher, log_path)["ndcg@10"]
    for checkpoint in (new_teacher, new_student):
        (response,) = genrec_deploy.load(checkpoint).predict([{"history": ["5"]}])
        assert "new" in response["items"], checkpoint
        assert evaluate_checkpoint(checkpoint, log_path)["ndcg@10"] > 0.9 * previous_ndcg


def test_catalog_that_changes_known_codes_is_rejected(data_directory, teacher, log_path, tmp_path):
    catalog_path = tmp_path / "catalog.json"
    catalog_path.write_text(json.dumps({"5": [0, 0, 0, 7]}))
    options = ("--data", log_path, "--catalog", catalog_path, "--from", teacher, "-o", tmp_path / "teacher")
    message = run_cli_expecting_error("train", data_directory / "teacher.toml", *options)
    assert "changes the codes of 1 known items, such as '5'" in message


def test_checkpoint_of_another_model_type_is_rejected(data_directory, teacher, student, log_path, tmp_path):
    options = ("--data", log_path, "--from", student, "-o", tmp_path / "output")
    message = run_cli_expecting_error("train", data_directory / "teacher.toml", *options)
    assert "Pass a TIGER teacher" in message
    message = run_cli_expecting_error("distill", teacher, "--preset", "sid-mlp-pp", *options)
    assert "the preset trains a sid-mlp-pp student" in message


def test_growing_an_imported_teacher_preserves_the_scores_of_known_items(tmp_path):
    checkpoint, known_items = import_letter_teacher(tmp_path)
    new_items = {"code-without-token": [1, 0, 0, 0], "code-outside-codebook": [300, 0, 0, 5]}
    new_catalog_path = tmp_path / "new-catalog.json"
    new_catalog_path.write_text(json.dumps(new_items))
    original = genrec_deploy.load(checkpoint)
    module, assets = warm_start_teacher(open_checkpoint(checkpoint), CatalogSource(new_catalog_path), max_history=None)
    grown = EagerRetriever(module, assets, original.limits)

    requests = [{"history": known_items[:25]}]
    all_items = [*known_items, *new_items]
    (original_scores,) = original.rescore_items(requests, [all_items])
    (grown_scores,) = grown.rescore_items(requests, [all_items])

    # The new tokens enlarge the softmax's denominator, so each known item's score falls slightly.
    for item in known_items:
        assert -0.05 < grown_scores[item] - original_scores[item] <= 1e-4
    assert len(grown_scores) == len(all_items)
    assert min(grown_scores.values()) > -100
    assert torch.equal(grown.module.encoder.norm.weight, original.module.encoder.norm.weight)


@pytest.fixture(scope="module")
def events(log_path):
    """(user, item, time) for the first events of the log, one of which is exactly at `CUTOFF_TIME`."""
    rows = [line.split(",") for line in log_path.read_text().splitlines()[1:1500]]
    rows[0][2] = CUTOFF_TIME
    return [(user, item, int(time)) for user, item, time in rows]


def write_log(path, events):
    rows = [f"{user},{item},{time}" for user, item, time in events]
    path.write_text("\n".join(["user,item,time", *rows]))
    return path


def train_up_to_cutoff(data_directory, events, checkpoint):
    """Train a teacher on `events` with --split-at, and return the command's result."""
    log_path = write_log(checkpoint.with_suffix(".csv"), events)
    options = ("--catalog", data_directory / "catalog.json", "--epochs", 2, "--split-at", CUTOFF_TIME)
    return run_cli("train", data_directory / "teacher.toml", "--data", log_path, *options, "-o", checkpoint)


@pytest.fixture(scope="module")
def cutoff_run(data_directory, events, tmp_path_factory):
    """The checkpoint and the command's result for a teacher that was trained on `events` with --split-at."""
    checkpoint = tmp_path_factory.mktemp("cutoff") / "teacher"
    return checkpoint, train_up_to_cutoff(data_directory, events, checkpoint)


def test_training_uses_every_event_up_to_the_cutoff_and_none_after(data_directory, events, cutoff_run, tmp_path):
    def hash_weights(checkpoint):
        return hash_file(checkpoint / "weights.safetensors")

    checkpoint, result = cutoff_run
    expected_hash = hash_weights(checkpoint)
    past_events = [(user, item, time) for user, item, time in events if time <= CUTOFF_TIME]
    sample_count = len(past_events) - len({user for user, _, _ in past_events})  # a user's first event is no target
    assert f"on {sample_count:,} samples" in result.stderr

    changed_after_cutoff = [(user, "0" if time > CUTOFF_TIME else item, time) for user, item, time in events]
    train_up_to_cutoff(data_directory, changed_after_cutoff, tmp_path / "changed after cutoff")
    assert hash_weights(tmp_path / "changed after cutoff") == expected_hash

    result = train_up_to_cutoff(data_directory, past_events, tmp_path / "truncated")
    assert hash_weights(tmp_path / "truncated") == expected_hash
    assert "validation quality is not measured" in result.stdout

    changed_at_cutoff = [(user, "0" if time == CUTOFF_TIME else item, time) for user, item, time in events]
    train_up_to_cutoff(data_directory, changed_at_cutoff, tmp_path / "changed at cutoff")
    assert hash_weights(tmp_path / "changed at cutoff") != expected_hash


def test_later_commands_use_the_checkpoints_cutoff(data_directory, events, cutoff_run, tmp_path):
    """The teacher may have been trained on users' last items, so a leave-last-out split would leak."""
    teacher_path, _ = cutoff_run
    log_path = write_log(tmp_path / "log.csv", events)
    student_path = tmp_path / "student"
    distill_command = ("distill", teacher_path, "--preset", data_directory / "student.toml", "--epochs", 1)

    past_events = [(user, item, time) for user, item, time in events if time <= CUTOFF_TIME]
    truncated_log_path = write_log(tmp_path / "truncated.csv", past_events)
    message = run_cli_expecting_error(*distill_command, "--data", truncated_log_path, "-o", student_path)
    assert "has no validation user with an event after" in message

    run_cli(*distill_command, "--data", log_path, "--floor", 0, "--json", "-o", student_path)
    test_metrics = evaluate_checkpoint(student_path, log_path)
    validation_metrics = evaluate_checkpoint(student_path, log_path, "--split", "validation")
    held_out_users = {user for user, _, time in events if time > CUTOFF_TIME}
    assert test_metrics["split_at"] == str(CUTOFF_TIME)
    assert test_metrics["cases"] + validation_metrics["cases"] == len(held_out_users)

    result = run_cli("evaluate", student_path, "--data", log_path, "--split-at", "last", "--json")
    assert result.json()["split_at"] is None
    assert "its training data may include some of these held-out items" in result.stderr

    options = ("--data", log_path, "--from", teacher_path, "--json", "-o", tmp_path / "next")
    message = run_cli_expecting_error("train", data_directory / "teacher.toml", *options)
    assert "Pass the new cutoff time as --split-at" in message
