"""Importing a T5 in each token layout, and the `--expected` and `--data` checks that detect a wrong one."""

import json

import numpy as np
import pytest

import genrec_deploy
from tests.retrieval.importers.layout_support import (
    CODES,
    LETTER_CATALOG,
    CtlabTeacher,
    CustomTeacher,
    LetterTeacher,
    PlainTeacher,
)
from tests.support import QUICK_VERIFY_OPTIONS, assert_same_responses, run_cli, run_cli_expecting_error


def assert_matches_transformers(checkpoint, external):
    model = genrec_deploy.load(checkpoint, beam=len(CODES))  # an exhaustive search
    assert_same_responses(model.predict(external.build_requests()), external.compute_expected_responses())


def write_json_lines(path, records):
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture(scope="module")
def ctlab_files(tmp_path_factory):
    """The `import` arguments of a saved `CtlabTeacher`, and its expected responses."""
    external = CtlabTeacher()
    return external.save_model(tmp_path_factory.mktemp("ctlab")), external.compute_expected_responses()


@pytest.mark.parametrize(
    ("teacher_class", "config_overrides"),
    [
        (LetterTeacher, {}),
        (PlainTeacher, {}),
        (CtlabTeacher, {}),
        (CustomTeacher, {}),
        (LetterTeacher, {"feed_forward_proj": "gated-gelu"}),
        (PlainTeacher, {"feed_forward_proj": "gated-gelu"}),
        (CtlabTeacher, {"feed_forward_proj": "gated-gelu"}),
        (LetterTeacher, {"feed_forward_proj": "gelu"}),
    ],
)
def test_teacher_scores_match_transformers(tmp_path, teacher_class, config_overrides):
    external = teacher_class()
    run_cli("import", *external.save_model(tmp_path, **config_overrides), "-o", tmp_path / "teacher")
    assert_matches_transformers(tmp_path / "teacher", external)


def test_letter_tokens_are_inferred_only_from_the_complete_catalog(tmp_path):
    external = LetterTeacher()
    arguments = external.save_model(tmp_path)
    (tmp_path / "t5/tokenizer.json").unlink()
    run_cli("import", *arguments, "-o", tmp_path / "teacher")
    assert_matches_transformers(tmp_path / "teacher", external)

    partial_catalog = dict(list(LETTER_CATALOG.items())[:9])
    (tmp_path / "items.json").write_text(json.dumps(partial_catalog))
    message = run_cli_expecting_error("import", *arguments, "-o", tmp_path / "partial")
    assert "put its tokenizer's files beside" in message


def test_code_without_a_token_is_rejected(tmp_path):
    arguments = LetterTeacher().save_model(tmp_path)
    (tmp_path / "items.json").write_text(json.dumps(LETTER_CATALOG | {"new": [1, 0, 0, 0]}))
    assert "there is no token '<a_1>'" in run_cli_expecting_error("import", *arguments, "-o", tmp_path / "teacher")


def test_gated_teacher_without_user_or_end_token_exports_and_verifies(tmp_path):
    # One decoder layer, because the export traces each one once per level.
    arguments = PlainTeacher().save_model(tmp_path, feed_forward_proj="gated-gelu", num_decoder_layers=1)
    checkpoint = tmp_path / "teacher"
    bundle = tmp_path / "bundle"
    run_cli("import", *arguments, "-o", checkpoint, "--max-history", 3)
    run_cli("export", checkpoint, "--target", "onnx", "--beam", 10, "--max-batch", 4, "-o", bundle)
    assert run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()["passed"]


@pytest.mark.parametrize(
    ("teacher_class", "options", "expected_message"),
    [
        (PlainTeacher, (), "Pass --layout"),
        (LetterTeacher, (), "Its keys match letter"),
        (CtlabTeacher, ("--layout", "plain"), "For an untied T5, use a layout with tied = false"),
        (CtlabTeacher, ("--layout", "genrec"), "lack 't5.'"),
        (PlainTeacher, ("--layout", "ctlab"), "has no item IDs"),
        (PlainTeacher, ("--layout", "plian"), 'Did you mean "plain"'),
        (PlainTeacher, ("--layout", "plain", "--separator", " "), "--separator is for a language model"),
    ],
)
def test_missing_or_wrong_layout_option_is_rejected(tmp_path, teacher_class, options, expected_message):
    arguments_without_layout = teacher_class().save_model(tmp_path)[:-2]
    message = run_cli_expecting_error("import", *arguments_without_layout, *options, "-o", tmp_path / "teacher")
    assert expected_message in message


def test_expected_responses_detect_a_wrong_max_history(ctlab_files, tmp_path):
    arguments, responses = ctlab_files
    expected_path = write_json_lines(tmp_path / "expected.jsonl", responses)
    command = ("import", *arguments, "-o", tmp_path / "teacher", "--expected", expected_path)
    assert "on line 3, a score differs by" in run_cli_expecting_error(*command, "--max-history", 20, code=4)
    assert not (tmp_path / "teacher").exists()

    comparison = run_cli(*command, "--json").json()["expected"]
    assert comparison["requests"] == 3
    assert comparison["worst_error"] < 1e-4
    assert comparison["overlap"] > 0.9
    assert "It reproduces the expected responses to 3 requests: worst error" in run_cli(*command, "--force").stdout


@pytest.mark.parametrize(
    ("build_overrides", "exit_code", "expected_message"),
    [
        (lambda response: {"scores": [score / 4 for score in response["scores"]]}, 4, "not divided by a length"),
        (lambda _: {"scores": [float("nan")] * 10}, 4, "a score differs by nan"),
        (lambda _: {"scores": None, "items": [f"item{row}" for row in range(10)]}, 4, "% of the expected items"),
        (lambda _: {"scores": [1]}, 2, 'line 1: "scores" needs a number for each item'),
        (lambda _: {"histroy": []}, 2, "line 1: unknown field 'histroy'"),
    ],
)
def test_mismatched_or_malformed_expected_responses_fail_the_import(
    ctlab_files, tmp_path, build_overrides, exit_code, expected_message
):
    arguments, responses = ctlab_files
    modified_responses = [response | build_overrides(response) for response in responses]
    expected_path = write_json_lines(tmp_path / "expected.jsonl", modified_responses)
    command = ("import", *arguments, "-o", tmp_path / "teacher", "--expected", expected_path)
    assert expected_message in run_cli_expecting_error(*command, code=exit_code)


def test_teacher_no_better_than_popularity_is_rejected(ctlab_files, tmp_path):
    arguments, _ = ctlab_files
    rng = np.random.default_rng(0)
    last_row = len(CODES) - 1
    sequences = {user: [f"item{min(row, last_row)}" for row in rng.geometric(0.3, 4)] for user in range(200)}
    log_path = tmp_path / "log.json"
    log_path.write_text(json.dumps(sequences))
    message = run_cli_expecting_error("import", *arguments, "-o", tmp_path / "teacher", "--data", log_path, code=4)
    assert "not measurably better than popularity" in message
    assert not (tmp_path / "teacher").exists()
