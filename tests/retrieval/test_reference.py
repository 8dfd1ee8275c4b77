"""A teacher and a student that were trained outside this project. The tests are skipped if their files are absent."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import T5Config, T5ForConditionalGeneration

import genrec_deploy
from tests.support import SHARED, assert_same_responses, requires_shared_data, run_cli, run_cli_expecting_error

pytestmark = requires_shared_data

REFERENCE_DIRECTORY = SHARED / "reference"
TEACHER_PATH = REFERENCE_DIRECTORY / "teacher.pth"
STUDENT_PATH = REFERENCE_DIRECTORY / "student.pth"
CATALOG_PATH = REFERENCE_DIRECTORY / "items.sem_ids"
LOG_PATH = SHARED / "data/instruments/Instruments.inter.json"
OTHER_CATALOG_PATH = SHARED / "data/beauty/index_rqvae.json"
CODEBOOK_SIZE = 256
LEVEL_OFFSETS = (1, 257, 513, 769)  # the token of each level's code 0


@pytest.fixture(scope="module")
def reference_models(tmp_path_factory):
    """A directory with the imported checkpoints "teacher" and "student"."""
    directory = tmp_path_factory.mktemp("reference")
    run_cli("import", TEACHER_PATH, "--catalog", CATALOG_PATH, "-o", directory / "teacher")
    run_cli("import", STUDENT_PATH, "--teacher", directory / "teacher", "-o", directory / "student")
    return directory


@pytest.fixture(scope="module")
def expected_responses():
    """The original student's responses, each with its request's "history"."""
    return [json.loads(line) for line in (REFERENCE_DIRECTORY / "expected.jsonl").read_text().splitlines()]


def load_transformers_teacher():
    config = T5Config(vocab_size=1027, d_model=128, d_ff=1024, d_kv=64, num_heads=6, num_layers=4)
    t5 = T5ForConditionalGeneration(config)
    state_dict = torch.load(TEACHER_PATH, weights_only=True)
    t5.load_state_dict({key.removeprefix("t5."): tensor for key, tensor in state_dict.items()})
    return t5.eval()


def take_last_items(catalog):
    return dict(list(catalog.items())[-1500:])


def add_random_items(catalog):
    new_codes = np.random.default_rng(0).integers(CODEBOOK_SIZE, size=(50_000, 4)).tolist()
    return catalog | {f"new{row}": codes for row, codes in enumerate(new_codes)}


@pytest.mark.parametrize("target", ["eager", "aoti", "onnx"])
def test_student_reproduces_the_expected_responses(reference_models, export_bundle, expected_responses, target):
    checkpoint = reference_models / "student"
    model = genrec_deploy.load(checkpoint if target == "eager" else export_bundle(checkpoint, target))
    requests = [{"history": response["history"]} for response in expected_responses]
    assert_same_responses(model.predict(requests), expected_responses)
    assert_same_responses([model.predict([request])[0] for request in requests], expected_responses)


@torch.no_grad()
def test_teacher_log_probabilities_match_transformers(reference_models, expected_responses):
    teacher = genrec_deploy.load(reference_models / "teacher")
    histories = [response["history"] for response in expected_responses]
    encoded, _ = teacher.encode_requests(histories, [""] * len(histories))
    tokens, attention_mask = map(torch.from_numpy, encoded.to_padded())
    catalog = teacher.assets.catalog
    target_rows = catalog.ids.find_rows([response["items"][0] for response in expected_responses])
    target_codes = torch.from_numpy(catalog.codes[target_rows]).long()

    target_tokens = target_codes + torch.tensor(LEVEL_OFFSETS)
    decoder_tokens = F.pad(target_tokens[:, :-1], (1, 0))
    t5 = load_transformers_teacher()
    logits = t5(input_ids=tokens, attention_mask=attention_mask, decoder_input_ids=decoder_tokens).logits
    expected_log_probs = logits.log_softmax(-1)

    states, valid_mask = teacher.module.encode(tokens, attention_mask)
    for level, actual in enumerate(teacher.module.decode(states, valid_mask, target_codes)):
        offset = LEVEL_OFFSETS[level]
        expected = expected_log_probs[:, level, offset : offset + CODEBOOK_SIZE]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_evaluate_reproduces_the_reference_metrics(reference_models, export_bundle):
    expected = json.loads((REFERENCE_DIRECTORY / "figures.json").read_text())
    bundle = export_bundle(reference_models / "student", "onnx")
    actual = run_cli("evaluate", bundle, "--data", LOG_PATH, "--json").json()
    assert {name: actual[name] for name in expected["student"]} == pytest.approx(expected["student"], abs=2e-4)
    assert actual["popularity"] == pytest.approx(expected["popularity"], abs=1e-5)


def test_other_catalog_of_the_same_shape_is_rejected(tmp_path):
    command = ("import", TEACHER_PATH, "--catalog", OTHER_CATALOG_PATH, "-o", tmp_path / "teacher")
    assert "does not match" in run_cli_expecting_error(*command)
    run_cli(*command, "--no-check-catalog")


@pytest.mark.parametrize("modify_catalog", [take_last_items, add_random_items])
def test_subset_and_superset_of_the_catalog_are_accepted(tmp_path, modify_catalog):
    catalog = modify_catalog(json.loads(CATALOG_PATH.read_text()))
    catalog_path = tmp_path / "catalog.json"
    catalog_path.write_text(json.dumps(catalog))
    run_cli("import", TEACHER_PATH, "--catalog", catalog_path, "-o", tmp_path / "teacher")
    (response,) = genrec_deploy.load(tmp_path / "teacher").predict([{"history": ["9921"]}])
    assert response["unknown"] == []
