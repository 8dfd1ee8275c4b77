"""Daily catalog updates: `tokenize --from` followed by `catalog`, as commands and as a recipe."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import read_manifest
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.verify import reports
from tests.support import QUICK_VERIFY_OPTIONS, patch_baseline_slowdown, run_cli, run_cli_expecting_error

pytestmark = pytest.mark.xdist_group("daily_update")

ITEM_COUNT = 40
BEAM_WIDTH = 99  # wider than the catalog, so that one response lists every live item
EXPORT_OPTIONS = ("--target", "onnx", "--beam", BEAM_WIDTH, "--max-batch", 8)
EMBEDDINGS = {
    f"i{index}": row for index, row in enumerate(np.random.default_rng(0).normal(size=(ITEM_COUNT, 8)).tolist())
}

TOKENIZE_TABLE = 'tokenize = { file = "today.json", from = "items.json", replace_items = true }'
DATA_TABLE = 'data = { log = "log.json" }'
RELEASE_TABLES = """
verify = { batches = [2], seconds = 0.01 }
release = { folder = "releases" }
"""


@pytest.fixture(scope="module")
def initial_directory(data_directory, tmp_path_factory):
    """Return a directory with a catalog, its tokenizer, a teacher and the teacher's bundle."""
    directory = tmp_path_factory.mktemp("initial")
    (directory / "vectors.json").write_text(json.dumps(EMBEDDINGS))
    histories = {user: [f"i{(user + step) % ITEM_COUNT}" for step in range(6)] for user in range(400)}
    (directory / "log.json").write_text(json.dumps(histories))
    shutil.copy(data_directory / "teacher.toml", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        run_cli("tokenize", "vectors.json", "--digits", 2, "-o", "items.json")
        run_cli("train", "teacher.toml", "--data", "log.json", "--catalog", "items.json", "-o", "teacher")
        run_cli("export", "teacher", *EXPORT_OPTIONS, "-o", "bundle")
    return directory


@pytest.fixture(autouse=True)
def working_directory(initial_directory, tmp_path, monkeypatch):
    """Run each test in a fresh copy of `initial_directory`."""
    monkeypatch.chdir(shutil.copytree(initial_directory, tmp_path / "work"))


def list_served_items(path="bundle"):
    (response,) = genrec_deploy.load(path, beam=BEAM_WIDTH).predict([{"history": []}], k=BEAM_WIDTH)
    return set(response["items"])


def drop_items(mapping, *items):
    return {item: value for item, value in mapping.items() if item not in items}


def tokenize_items(embeddings, *options):
    """Extend items.json in place with `embeddings`."""
    Path("today.json").write_text(json.dumps(embeddings))
    return run_cli("tokenize", "today.json", "--from", "items.json", *options, "-o", "items.json")


def update_bundle(catalog_path="items.json"):
    return run_cli("catalog", "bundle", "--catalog", catalog_path, "-o", "bundle", "--force")


def run_nightly_recipe(embeddings, bundle_path, data_table="", code=0):
    """Run a recipe that tokenizes `embeddings`, updates `bundle_path` and releases it as "served"."""
    Path("today.json").write_text(json.dumps(embeddings))
    catalog_table = f'catalog = {{ bundle = "{bundle_path}", name = "served" }}'
    Path("nightly.toml").write_text("\n".join([data_table, catalog_table, TOKENIZE_TABLE, RELEASE_TABLES]))
    return run_cli("run", "nightly.toml", code=code)


@pytest.mark.parametrize("withdrawal_method", ["replace_items", "edited_catalog", "separate_file"])
def test_withdrawal_persists_until_item_is_tokenized_again(withdrawal_method):
    initial_codes = json.loads(Path("items.json").read_text())
    catalog_path = "filtered.json" if withdrawal_method == "separate_file" else "items.json"
    if withdrawal_method == "replace_items":
        result = tokenize_items(drop_items(EMBEDDINGS, "i5"), "--replace-items")
        assert "1 items that the file lacks" in result.stdout
    else:
        Path(catalog_path).write_text(json.dumps(drop_items(initial_codes, "i5")))
    update_bundle(catalog_path)

    for new_item in ("day2", "day3"):
        tokenize_items({new_item: EMBEDDINGS["i1"]})
        update_bundle()
        assert list_served_items() & {"i5", new_item} == {new_item}

    tokenize_items({"i5": EMBEDDINGS["i9"]})
    assert "1 restored" in update_bundle().stdout
    assert json.loads(Path("items.json").read_text())["i5"] == initial_codes["i5"]


def test_replace_items_requires_from_option():
    message = run_cli_expecting_error("tokenize", "vectors.json", "--replace-items", "-o", "new.json")
    assert "Pass that catalog as --from" in message


def test_colliding_items_get_reserved_ids_until_those_run_out():
    last_codebook_size = read_manifest(Path("teacher")).config["vocabulary"]["codebooks"][-1]
    duplicate_count = 8
    tokenize_items({f"copy{index}": EMBEDDINGS["i0"] for index in range(duplicate_count)})
    assert "share" not in update_bundle().stderr
    assert Catalog.load(Path("bundle")).compute_statistics()["colliding_items"] == 0

    tokenize_items({f"more{index}": EMBEDDINGS["i0"] for index in range(last_codebook_size)})
    assert "new items share a semantic ID" in update_bundle().stderr
    assert len(list_served_items()) == ITEM_COUNT + duplicate_count + last_codebook_size

    # The shared IDs are stable across updates, with or without the tokenizer.
    assert "no change" in update_bundle().stdout
    assert "no change" in update_bundle(shutil.copy("items.json", "without-tokenizer.json")).stdout
    run_cli("verify", "bundle", *QUICK_VERIFY_OPTIONS)


def test_warm_start_preserves_withdrawals():
    tokenize_items(drop_items(EMBEDDINGS, "i5"), "--replace-items")
    run_cli("train", "teacher.toml", "--data", "log.json", "--from", "teacher", "--catalog", "items.json", "-o", "next")
    assert list_served_items("next") == EMBEDDINGS.keys() - {"i5"}


def test_recipe_updates_bundle_from_item_file_and_carries_quality_verdict(monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.setattr(reports, "REPORT_SUFFIXES", (".json", ".md"))
    second_day_items = drop_items(EMBEDDINGS, "i5") | {"a": EMBEDDINGS["i0"]}
    assert "no quality verdict exists" in run_nightly_recipe(second_day_items, "bundle", code=4).stderr
    assert not Path("releases/current").exists()
    assert "served, baseline: not run" in run_nightly_recipe(second_day_items, "bundle", DATA_TABLE).stdout
    first_release_codes = Catalog.load(Path("releases/current/served")).codes.copy()

    for new_item in ("b", "c"):
        items = {new_item: EMBEDDINGS["i0"]} | second_day_items
        stdout = run_nightly_recipe(items, "releases/current/served").stdout
        assert "quality: not measured now, and carried from" in stdout
        assert "releases/0001/served" in stdout
        assert list_served_items("releases/current/served") == items.keys()
    latest_codes = Catalog.load(Path("releases/current/served")).codes
    assert np.array_equal(latest_codes[: ITEM_COUNT + 1], first_release_codes)
    assert "log.json (sha256" in Path("releases/current/report.md").read_text()


def test_recipe_sets_attributes_without_a_catalog_file_and_reruns_when_they_change(monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.setattr(reports, "REPORT_SUFFIXES", (".json",))
    catalog_table = 'catalog = { bundle = "bundle", name = "served", attributes = "attributes.csv" }'
    Path("attributes.toml").write_text("\n".join([DATA_TABLE, catalog_table, RELEASE_TABLES]))
    for item in ("i3", "i7"):
        Path("attributes.csv").write_text(f"item,region\n{item},de\ni0,fr\n")
        run_cli("run", "attributes.toml")
        (response,) = genrec_deploy.load("releases/current/served").predict(
            [{"history": [], "filter": {"region": "de"}}]
        )
        assert response["items"] == [item]


def test_quality_verdict_is_not_carried_to_other_precision_or_recoded_items(monkeypatch):
    patch_baseline_slowdown(monkeypatch, 1)
    monkeypatch.setattr(reports, "REPORT_SUFFIXES", (".json",))
    run_nightly_recipe(EMBEDDINGS, "bundle", DATA_TABLE)
    run_cli("export", "teacher", *EXPORT_OPTIONS, "--precision", "fp16", "-o", "bundle-fp16")
    assert "no quality verdict exists" in run_nightly_recipe(EMBEDDINGS, "bundle-fp16", code=4).stderr

    codes = json.loads(Path("items.json").read_text())
    Path("recoded.json").write_text(json.dumps(codes | {"i0": codes["i1"]}))
    catalog_table = 'catalog = { bundle = "releases/current/served", file = "recoded.json", allow_new_codes = true }'
    Path("recode.toml").write_text(catalog_table + RELEASE_TABLES)
    assert "no quality verdict exists" in run_cli("run", "recode.toml", code=4).stderr
