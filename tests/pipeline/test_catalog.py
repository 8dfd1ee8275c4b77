"""The `catalog` command, which adds and withdraws a bundle's items without compiling it again."""

import json
import shutil

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import read_manifest
from genrec_deploy.retrieval.inference.compiled import CompiledRetriever
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    RANKER_LIMITS,
    copy_and_modify_artifact,
    get_score_matrix,
    run_cli,
    run_cli_expecting_error,
)

REQUESTS = [{"history": [str(item), str(item + 40)]} for item in range(0, 600, 30)]


@pytest.fixture
def catalog(data_directory):
    """The semantic ID of each of the student's 700 items, by item ID."""
    return json.loads((data_directory / "catalog.json").read_text())


@pytest.fixture
def prepare_update(tmp_path):
    """A function that writes a catalog file, and returns the command that applies it to a bundle."""

    def prepare_command(bundle, catalog, output_name="updated"):
        catalog_path = tmp_path / "items.json"
        catalog_path.write_text(json.dumps(catalog))
        return "catalog", bundle, "--catalog", catalog_path, "-o", tmp_path / output_name

    return prepare_command


def drop_first_items(catalog, count):
    return dict(list(catalog.items())[count:])


def test_withdrawn_items_are_never_returned_but_stay_valid_in_histories(
    bundle, catalog, prepare_update, log_path, tmp_path
):
    """Withdrawing items changes no other item's score, and restoring them restores the original responses."""
    updated_bundle = tmp_path / "updated"
    original_responses = genrec_deploy.load(bundle).predict(REQUESTS, k=50)
    top_items = {response["items"][0] for response in original_responses}
    history_items = {request["history"][0] for request in REQUESTS}
    withdrawn_items = top_items | history_items
    reduced_catalog = {item: codes for item, codes in catalog.items() if item not in withdrawn_items}

    changes = run_cli(*prepare_update(bundle, reduced_catalog), "--json").json()["changes"]
    assert changes["withdrawn"] == len(withdrawn_items)
    assert changes["live"] == 700 - len(withdrawn_items)
    assert changes["added"] == 0

    updated_responses = genrec_deploy.load(updated_bundle).predict(REQUESTS, k=50)
    for original, updated in zip(original_responses, updated_responses, strict=True):
        actual_scores = dict(zip(updated["items"], updated["scores"], strict=True))
        assert not withdrawn_items & actual_scores.keys()
        assert updated["unknown"] == []
        original_top_ten = zip(original["items"][:10], original["scores"][:10], strict=True)
        expected_scores = {item: score for item, score in original_top_ten if item not in withdrawn_items}
        assert {item: actual_scores[item] for item in expected_scores} == pytest.approx(expected_scores, abs=1e-5)
    assert run_cli("evaluate", updated_bundle, "--data", log_path, "--json").json()["cases"] < 1200

    restore_result = run_cli(*prepare_update(updated_bundle, catalog), "--force")
    assert f"{len(withdrawn_items)} restored" in restore_result.stdout
    assert genrec_deploy.load(updated_bundle).predict(REQUESTS, k=50) == original_responses


@pytest.mark.parametrize("target", ["onnx", "aoti"])
def test_new_items_with_a_larger_fan_out_verify_on_the_same_graph(
    student, export_bundle, catalog, prepare_update, tmp_path, target
):
    bundle = export_bundle(student, target)
    original_model = genrec_deploy.load(bundle)
    original_manifest = read_manifest(bundle)
    top_item = original_model.predict(REQUESTS[:1])[0]["items"][0]
    codebook_size = original_manifest.config["vocabulary"]["codebooks"][2]
    new_items = {f"<script>{code}": [*catalog[top_item][:2], code, 0] for code in range(codebook_size)}

    run_cli(*prepare_update(bundle, drop_first_items(catalog, 5) | new_items))
    updated_bundle = tmp_path / "updated"
    updated_model = genrec_deploy.load(updated_bundle)
    assert len(updated_model.trie.tables["slots_2"]) == codebook_size > len(original_model.trie.tables["slots_2"])

    graph_hashes = {name: digest for name, digest in original_manifest.files.items() if "search" in name}
    assert graph_hashes
    assert graph_hashes.items() <= read_manifest(updated_bundle).files.items()

    old_history_response, new_history_response = updated_model.predict([REQUESTS[0], {"history": ["<script>0"]}], k=50)
    assert new_items.keys() & old_history_response["items"]
    assert new_history_response["unknown"] == []
    run_cli("verify", updated_bundle, *QUICK_VERIFY_OPTIONS)


def test_attributes_filter_requests_and_survive_a_catalog_update(bundle, catalog, prepare_update, tmp_path):
    attributes_path = tmp_path / "attributes.csv"
    attributes_path.write_text("item,genre,region\n" + "".join(f"{i},g{i % 7}|g{i % 5},r{i % 3}\n" for i in range(700)))
    run_cli("catalog", bundle, "--attributes", attributes_path, "-o", tmp_path / "with-attributes")
    run_cli(*prepare_update(tmp_path / "with-attributes", drop_first_items(catalog, 100) | {"new": catalog["111"]}))

    request = {"history": ["4"], "filter": {"genre": ["g6", "unknown"], "region": "r0"}}
    (response,) = genrec_deploy.load(tmp_path / "updated").predict([request], k=50)
    assert set(response["items"]) == {str(i) for i in range(100, 700) if i % 7 == 6 and i % 3 == 0}
    assert run_cli("inspect", tmp_path / "updated", "--json").json()["attributes"] == ["genre", "region"]
    run_cli("verify", tmp_path / "updated", *QUICK_VERIFY_OPTIONS)
    assert "pass --catalog, --attributes or both" in run_cli_expecting_error("catalog", bundle, "-o", tmp_path / "x")


@pytest.mark.usefixtures("private_temp_directory")
def test_verify_detects_a_graph_that_ignores_its_filter_tables(bundle, monkeypatch):
    run_search = CompiledRetriever._run_search

    def run_without_filters(self, tokens, trie_tables, filter_tables):
        return run_search(self, tokens, trie_tables, list(map(np.zeros_like, filter_tables)))

    monkeypatch.setattr(CompiledRetriever, "_run_search", run_without_filters)
    assert "excluded items" in run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, code=4).stdout


def test_changed_codes_need_allow_new_codes(bundle, catalog, prepare_update, tmp_path):
    command = prepare_update(bundle, catalog | {"0": catalog["1"]})
    assert "changes the codes of 1 known items" in run_cli_expecting_error(*command)
    assert not (tmp_path / "updated").exists()
    run_cli(*command, "--allow-new-codes")
    verify_result = run_cli("verify", tmp_path / "updated", *QUICK_VERIFY_OPTIONS)
    assert "other codes than the model was trained on" in verify_result.stdout


def test_withdrawing_over_20_percent_needs_allow_withdrawal(bundle, catalog, prepare_update, tmp_path):
    run_cli(*prepare_update(bundle, drop_first_items(catalog, 140), "at the limit"))
    command = prepare_update(bundle, drop_first_items(catalog, 141))
    assert "lacks 141 of the bundle's 700 live items" in run_cli_expecting_error(*command)
    assert not (tmp_path / "updated").exists()
    run_cli(*command, "--allow-withdrawal")


def test_semantic_ids_that_do_not_fit_the_codebooks_are_rejected(bundle, catalog, prepare_update, tmp_path):
    out_of_range_catalog = catalog | {"x": [0, 9999, 0, 0]}
    assert "item 'x': code 2 is 9999" in run_cli_expecting_error(*prepare_update(bundle, out_of_range_catalog))
    assert "has 2 codes per item, not 4" in run_cli_expecting_error(*prepare_update(bundle, {"x": [0, 0]}))
    assert not (tmp_path / "updated").exists()


@pytest.mark.usefixtures("private_temp_directory")
def test_verify_detects_corrupt_codes_in_an_updated_bundle(bundle, catalog, prepare_update, tmp_path):
    def rotate_codes(directory, _manifest):
        codes_path = directory / "catalogue/codes.npy"
        np.save(codes_path, np.roll(np.load(codes_path), 1, axis=0))

    run_cli(*prepare_update(bundle, catalog))
    corrupt_bundle = copy_and_modify_artifact(tmp_path / "updated", tmp_path / "corrupt", rotate_codes)
    stdout = run_cli("verify", corrupt_bundle, *QUICK_VERIFY_OPTIONS, code=4).stdout
    assert "catalog is not the checkpoint's" in stdout
    assert "first diverge at the tables" in stdout


def test_moved_bundle_needs_its_source_checkpoint(student, teacher, bundle, catalog, prepare_update, tmp_path):
    moved_bundle = shutil.copytree(bundle, tmp_path / "moved/bundle")
    command = prepare_update(moved_bundle, catalog)
    assert "Pass it as --checkpoint" in run_cli_expecting_error(*command)
    assert "is not the checkpoint" in run_cli_expecting_error(*command, "--checkpoint", teacher)
    run_cli(*command, "--checkpoint", student)


def test_new_ranking_items_get_their_features_from_the_item_table(ranker, export_bundle, impressions, tmp_path):
    bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS)
    updated_bundle = tmp_path / "updated"
    header, withdrawn_row, *live_rows = (impressions.parent / "items.csv").read_text().splitlines()
    feature_names = header.split(",")[1:]
    withdrawn_item = withdrawn_row.split(",")[0]
    live_item, *feature_values = live_rows[0].split(",")
    new_item = 'a"b'
    new_row = ",".join(['"a""b"', *feature_values])

    # As a spreadsheet exports it: a title line, an upper-case header, a blank line, semicolons and CRLF.
    table_path = tmp_path / "items.csv"
    table_text = "\r\n".join([header.upper(), "", *live_rows, new_row]).replace(",", ";")
    table_path.write_text(f"Today's items\n{table_text}")
    assert "1 added, 1 withdrawn." in run_cli("catalog", bundle, "--catalog", table_path, "-o", updated_bundle).stdout

    # The updated model scores the new item as the original does when the request has the item's features inline.
    original_model = genrec_deploy.load(bundle, prefix_cache_mb=0)  # a hit and a miss may round differently
    updated_model = genrec_deploy.load(updated_bundle, prefix_cache_mb=0)
    item_features = original_model.tables.schema.get_features("item")
    numeric_names = {feature.name for feature in item_features if feature.edges is not None}
    inline_features = {
        name: [float(value) if name in numeric_names else value]
        for name, value in zip(feature_names, feature_values, strict=True)
    }
    request = {"history": [withdrawn_item, live_item], "candidates": [new_item]}
    inline_request = request | {"candidates": {"item": [new_item], **inline_features}}
    (response,) = updated_model.predict([request])
    featureless_response, inline_response = original_model.predict([request, inline_request])
    assert response["unknown"] == []
    assert "withdrawn" not in response
    expected_scores = pytest.approx(get_score_matrix(inline_response), abs=1e-6)
    assert get_score_matrix(response) == expected_scores
    assert get_score_matrix(featureless_response) != expected_scores

    # A withdrawn candidate keeps its score, and the response lists it.
    withdrawn_request = request | {"candidates": [live_item, withdrawn_item]}
    expected_response = original_model.predict([withdrawn_request])[0] | {"withdrawn": [withdrawn_item]}
    assert updated_model.predict([withdrawn_request])[0] == expected_response
    run_cli("verify", updated_bundle, *QUICK_VERIFY_OPTIONS)


def test_item_table_without_a_feature_column_is_rejected(ranker, export_bundle, impressions, tmp_path):
    bundle = export_bundle(ranker, "onnx", *RANKER_LIMITS)
    header, first_row, *_ = (impressions.parent / "items.csv").read_text().splitlines()
    truncated_header, _, missing_column = header.rpartition(",")
    truncated_row = first_row.rpartition(",")[0]
    table_path = tmp_path / "items.csv"
    table_path.write_text(f"{truncated_header}\n{truncated_row}")
    message = run_cli_expecting_error("catalog", bundle, "--catalog", table_path, "-o", tmp_path / "updated")
    assert f"has no column '{missing_column}'" in message
