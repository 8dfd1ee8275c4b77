"""Backward compatibility with the artifacts of earlier releases.

Each subdirectory has the artifacts of one format version, and an answers.json with a request and its response for each.
"""

import json
import tomllib
from pathlib import Path

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import FORMAT_VERSION
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    ROOT,
    assert_same_responses,
    get_score_matrix,
    run_cli,
    run_cli_expecting_error,
)

FIXTURE_DIRECTORY = Path(__file__).parent
# The stored "request" and "response" of each artifact, by its path relative to FIXTURE_DIRECTORY.
GOLDEN_CASES = {
    f"{path.parent.name}/{name}": case
    for path in sorted(FIXTURE_DIRECTORY.glob("*/answers.json"))
    for name, case in json.loads(path.read_text()).items()
}
# Reduced precision amplifies the differences between CPUs and between versions of ONNX Runtime.
TOLERANCES = {"2/student-onnx-int8": 0.02, "2/ranker-onnx-fp16": 1e-3}


@pytest.mark.parametrize("name", GOLDEN_CASES)
def test_stored_artifact_loads_and_reproduces_its_response(name):
    path = FIXTURE_DIRECTORY / name
    assert run_cli("inspect", path, "--json").json()["format"] == int(path.parent.name)

    (actual,) = genrec_deploy.load(path).predict([GOLDEN_CASES[name]["request"]])
    expected = GOLDEN_CASES[name]["response"]
    if "ranker" in name:
        tolerance = TOLERANCES.get(name, 1e-5)
        np.testing.assert_allclose(get_score_matrix(actual), get_score_matrix(expected), atol=tolerance)
    else:
        assert_same_responses([actual], [expected], TOLERANCES.get(name, 1e-4))


@pytest.mark.parametrize("name", ["1/student-onnx", "2/student-onnx", "2/ranker-onnx"])
def test_stored_fp32_bundle_passes_verify(name):
    assert run_cli("verify", FIXTURE_DIRECTORY / name, *QUICK_VERIFY_OPTIONS, "--json").json()["passed"]


@pytest.mark.parametrize("name", ["2/student-onnx-int8", "2/ranker-onnx-fp16"])
def test_stored_reduced_precision_bundle_without_probes_fails_verify(name):
    message = run_cli_expecting_error("verify", FIXTURE_DIRECTORY / name, *QUICK_VERIFY_OPTIONS, code=4)
    assert "has no probe outputs" in message
    assert "Export it again" in message


@pytest.mark.parametrize("name", ["1/student-onnx", "2/student-onnx"])
def test_stored_bundle_excludes_seen_items_after_its_search_and_rejects_filters(name, tmp_path):
    model = genrec_deploy.load(FIXTURE_DIRECTORY / name)
    history = model.predict([{"history": []}], k=4)[0]["items"]
    beam_items = model.predict([{"history": history}], k=model.limits.beam)[0]["items"]
    assert set(history) & set(beam_items)
    expected_items = [item for item in beam_items if item not in history][:3]
    assert model.predict([{"history": history, "k": 3}], exclude_seen=True)[0]["items"] == expected_items

    for fields in ({"exclude": history}, {"allow": history}, {"filter": {"genre": "Drama"}}):
        with pytest.raises(genrec_deploy.InputError, match="Export it again"):
            model.predict([{"history": history} | fields])
    (tmp_path / "items.csv").write_text(f"item,genre\n{history[0]},Drama\n")
    command = ("catalog", FIXTURE_DIRECTORY / name, "--attributes", tmp_path / "items.csv", "-o", tmp_path / "bundle")
    assert "Export it again" in run_cli_expecting_error(*command)


def test_stored_tokenizer_adds_an_item_and_keeps_existing_semantic_ids(tmp_path):
    stored_catalog_path = FIXTURE_DIRECTORY / "2/items.json"
    embeddings_path = tmp_path / "new.json"
    output_path = tmp_path / "items.json"
    embeddings_path.write_text(json.dumps({"new": [0.1, 0.2, 0.3, 0.4]}))
    run_cli("tokenize", embeddings_path, "--from", stored_catalog_path, "-o", output_path)

    stored_catalog = json.loads(stored_catalog_path.read_text())
    updated_catalog = json.loads(output_path.read_text())
    assert updated_catalog == stored_catalog | {"new": updated_catalog["new"]}


def test_package_version_matches_the_changelog_and_covers_the_format_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    newest_entry = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]
    assert newest_entry.startswith(version)
    assert tuple(map(int, version.split("."))) >= (0, FORMAT_VERSION)
