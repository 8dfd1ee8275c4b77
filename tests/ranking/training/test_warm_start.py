"""Tests of `train --from`, which extends a previous ranker's tables and continues to train it."""

import numpy as np
import torch

import genrec_deploy
from genrec_deploy.data.impression_spec import read_impression_spec
from genrec_deploy.data.impressions import read_impressions
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.eager import EagerRanker
from genrec_deploy.ranking.presets import InputConfig
from genrec_deploy.ranking.training.warm_start import extend_model, extend_tables
from tests.support import get_score_matrix, run_cli, run_cli_expecting_error


def replace_item_3(rows):
    """Replace item "3" with the item "new", in a scene that the previous ranker does not know."""
    return [[row[0], "new", row[2], "a new scene", *row[4:]] if row[1] == "3" else row for row in rows]


def get_embedding_rows(model, item_ids):
    """Return each item's row in the item embedding table."""
    return model.tables.item_rows[model.tables.ids.find_rows(item_ids), 0].tolist()


def evaluate_click_auc(checkpoint, spec_path):
    return run_cli("evaluate", checkpoint, "--data", spec_path, "--json").json()["auc"]["click"]


def test_extending_the_tables_preserves_scores(ranker, rewrite_impressions):
    spec_path = rewrite_impressions(train=lambda rows: rows + replace_item_3(rows))
    log = read_impressions(read_impression_spec(DataSource(spec_path)), with_test=False)
    previous = genrec_deploy.load(ranker)
    tables, _ = extend_tables(previous.tables, ranker, log, InputConfig())
    module = extend_model(previous.module, tables.schema)
    module.items.data = torch.cat([previous.module.items, previous.module.network.unknown_item[None]]).detach()
    extended = EagerRanker(module, tables, previous.limits)
    assert extended.tables.schema.items == previous.tables.schema.items + 1
    assert len(extended.module.features) == len(previous.module.features) + 1

    # A warm start recomputes the item table's rates from the new log, so the requests override them.
    requests = generate_requests(previous, [(30, 16), (0, 3)])
    for request in requests:
        for columns in (request["history"], request["candidates"]):
            for feature in extended.tables.schema.get_features("rate"):
                columns[feature.name] = [0.1] * len(columns["item"])
    for actual, expected in zip(extended.predict(requests), previous.predict(requests), strict=True):
        np.testing.assert_allclose(get_score_matrix(actual), get_score_matrix(expected), atol=1e-6)


def test_warm_start_adds_new_items_and_preserves_existing_embeddings(
    data_directory, ranker, rewrite_impressions, tmp_path
):
    spec_path = rewrite_impressions(train=replace_item_3, test=replace_item_3)
    checkpoint = tmp_path / "checkpoint"
    options = ("--data", spec_path, "--from", ranker, "--json", "-o", checkpoint)
    result = run_cli("train", data_directory / "ranker.toml", *options).json()
    assert len(result["origin"]["training"]["training_loss"]) == 1  # a quarter of the preset's 4 epochs

    previous = genrec_deploy.load(ranker)
    updated = genrec_deploy.load(checkpoint)
    assert torch.equal(updated.module.items[:-1], previous.module.items)
    assert get_embedding_rows(updated, ["3"]) == get_embedding_rows(previous, ["3"])
    assert get_embedding_rows(updated, ["new"]) == [len(previous.module.items)]
    assert evaluate_click_auc(checkpoint, spec_path) > evaluate_click_auc(ranker, spec_path) - 0.005


def test_warm_start_rejects_data_with_different_features(data_directory, ranker, rewrite_impressions, tmp_path):
    spec_path = rewrite_impressions()
    spec_path.write_text(spec_path.read_text().replace('features = ["scene"]', "features = []"))
    options = ("--data", spec_path, "--from", ranker, "-o", tmp_path / "checkpoint")
    message = run_cli_expecting_error("train", data_directory / "ranker.toml", *options)
    assert "and the data differ in scene" in message
