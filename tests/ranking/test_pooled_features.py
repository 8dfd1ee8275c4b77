"""Lists and vectors as features, from training to a bundle's catalog update."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import genrec_deploy
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.evaluation.metrics import compute_auc, compute_logits
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.ranking.inference.predictor import compute_probabilities
from tests.ranking.pooled_data import KNOWN_ITEM_COUNT, TEST_ROW_COUNT, VECTOR_SIZE
from tests.support import (
    POOLED_BUNDLE_OPTIONS,
    QUICK_VERIFY_OPTIONS,
    build_ranking_task,
    copy_and_modify_artifact,
    get_score_matrix,
    run_cli,
    run_cli_expecting_error,
)


@pytest.fixture(scope="module")
def model(pooled_ranker):
    return genrec_deploy.load(pooled_ranker)


@pytest.fixture(scope="module")
def pooled_bundle(pooled_ranker, export_bundle):
    """An ONNX bundle with int8 item tables."""
    return export_bundle(pooled_ranker, "onnx", *POOLED_BUNDLE_OPTIONS)


@pytest.fixture(scope="module")
def item_columns(pooled_impressions):
    return pq.read_table(pooled_impressions.parent / "items.parquet").to_pydict()


def score_candidates(model, candidates, **fields):
    return get_score_matrix(model.predict([{"history": ["1", "2"], "candidates": candidates, **fields}])[0])


def test_ranker_and_trees_learn_lists_and_vectors_for_unseen_items(pooled_ranker, pooled_impressions):
    metrics = run_cli("evaluate", pooled_ranker, "--data", pooled_impressions, "--boosted-trees", "--json").json()
    assert metrics["new_items"]["rows"] == metrics["rows"] == TEST_ROW_COUNT
    # With 5% of the labels flipped, the best possible AUC is about 0.95. A leak would exceed it.
    assert all(0.85 < auc < 0.97 for auc in metrics["new_items"]["auc"].values())
    assert all(0.75 < auc < 0.97 for auc in metrics["boosted_trees"].values())
    assert metrics["item_rate"]["liked"] == 0.5


def test_training_evaluation_and_predict_compute_the_same_scores(pooled_ranker, model, pooled_impressions):
    samples = RANKING.evaluation.load_eval_set(DataSource(pooled_impressions), model, max_requests=100)
    with torch.no_grad():
        training_logits = build_ranking_task(model.module, samples).compute_logits(np.arange(100)).numpy()
    np.testing.assert_allclose(compute_logits(model, samples), training_logits, atol=1e-4)
    predicted_scores = np.hstack(list(map(get_score_matrix, model.predict(list(samples.requests))))).T
    np.testing.assert_allclose(predicted_scores, compute_probabilities(training_logits), atol=1e-5)


def test_item_outside_the_table_is_scored_from_its_vector(pooled_ranker, model, item_columns):
    new_items = slice(KNOWN_ITEM_COUNT, None)
    stored_scores = score_candidates(model, item_columns["item"][new_items])[0]
    vectors = item_columns["embedding"][new_items]
    for column in (vectors, np.array(vectors), pa.array(vectors)):
        scores = score_candidates(model, {"item": ["new"] * len(vectors), "embedding": column})[0]
        assert compute_auc(scores, stored_scores > 0.5) > 0.97


def test_request_overrides_a_list_and_null_keeps_the_stored_value(pooled_ranker, model, item_columns):
    item = next(index for index, genres in enumerate(item_columns["genres"]) if genres.count("|") > 1)
    genres = item_columns["genres"][item].split("|")
    overrides = [None, [None, *genres[::-1], ""], genres * 50, [], ["drama"], ["polka"]]
    request = {"history": [], "candidates": {"item": [item] * len(overrides), "genres": overrides}}
    (response,) = model.predict([request])
    stored, reordered, repeated, *others = response["scores"]["liked"]
    assert [reordered, repeated] == pytest.approx([stored] * 2, abs=1e-5)
    assert all(score != pytest.approx(stored, abs=1e-5) for score in others)
    assert response["unknown_values"] == {"genres": ["polka"]}
    assert response["defaulted"] == ["interests", "taste", "query"]


@pytest.mark.parametrize(
    ("column", "expected_message"),
    [
        ({"genres": ["drama|comedy"]}, "candidates.genres: .* is not a list"),
        ({"genres": [[["drama"]]]}, "is not a category"),
        ({"embedding": [[1, 2]]}, "has 2 numbers, and the model reads 24"),
        ({"embedding": [["1"] * VECTOR_SIZE]}, "not a list of finite numbers"),
        ({"embedding": [[None] * VECTOR_SIZE]}, "not a list of finite numbers"),
        ({"embedding": [[float("nan")] * VECTOR_SIZE]}, "not a list of finite numbers"),
        ({"embedding": [[1e300] * VECTOR_SIZE]}, "not a list of finite numbers"),
        ({"embedding": [[10**400] * VECTOR_SIZE]}, "not a list of finite numbers"),
        ({"rating": [5]}, "unknown candidates column 'rating'"),
    ],
)
def test_invalid_values_are_rejected(pooled_ranker, model, column, expected_message):
    with pytest.raises(genrec_deploy.InputError, match=expected_message):
        score_candidates(model, {"item": ["1"], **column})


def test_prefix_cache_distinguishes_profile_vectors_and_chunks_keep_their_embeddings(pooled_bundle):
    cached_model = genrec_deploy.load(pooled_bundle)
    uncached_model = genrec_deploy.load(pooled_bundle, prefix_cache_mb=0)
    (request,) = generate_requests(cached_model, [(0, 40)])
    all_scores = []
    for taste in ([3, 0, 0], [-3, 0, 0], [3, 0, 0]):
        request["profile"] = {"interests": [], "taste": taste}
        all_scores.append(get_score_matrix(cached_model.predict([request])[0]))
        np.testing.assert_allclose(all_scores[-1], get_score_matrix(uncached_model.predict([request])[0]), atol=1e-5)
    assert (all_scores[0][2] - all_scores[1][2]).min() > 0.3


def test_int8_tables_pass_verify_against_the_unrounded_checkpoint(pooled_ranker, pooled_bundle, pooled_impressions):
    for name in ("embeddings/items.npy", "items/pooled.npy"):
        assert np.load(pooled_bundle / name).dtype == np.int8
    options = ("--data", pooled_impressions, "--json")
    figures = run_cli("verify", pooled_bundle, *QUICK_VERIFY_OPTIONS, *options).json()["bundles"][0]["quality"][
        "figures"
    ]
    assert figures["checkpoint"] == run_cli("evaluate", pooled_ranker, *options).json()["auc"]
    assert figures["bundle"] != figures["checkpoint"]
    assert figures["bundle"] == pytest.approx(figures["checkpoint"], abs=0.001)


@pytest.mark.usefixtures("private_temp_directory")
@pytest.mark.parametrize("file_name", ["embeddings/items_scales.npy", "items/pooled_scales.npy"])
def test_verify_detects_one_wrong_scale(pooled_ranker, pooled_bundle, tmp_path, file_name):
    def double_scale(directory, _manifest):
        scales = np.load(directory / file_name)
        scales[7] *= 2
        np.save(directory / file_name, scales)

    bundle = copy_and_modify_artifact(pooled_bundle, tmp_path / "bundle", double_scale)
    result = run_cli("verify", bundle, "--checkpoint", pooled_ranker, "--json", code=4).json()
    assert "not the checkpoint's" in result["bundles"][0]["parity"]["failures"][0]


def test_catalog_update_reads_lists_and_vectors_from_text(pooled_ranker, pooled_bundle, item_columns, tmp_path):
    rows = list(zip(*item_columns.values(), strict=True))
    _, genres, vector = rows[-1]
    rows[0] = (0, "drama|genre 3|genre 4", rows[0][2])
    rows.append(("copy", genres, vector))
    lines = [f'{item},{genres},"{vector}"' for item, genres, vector in rows]
    (tmp_path / "items.csv").write_text("\n".join(["item,genres,embedding", *lines]))

    options = ("--catalog", tmp_path / "items.csv", "--json")
    changes = run_cli("catalog", pooled_bundle, *options, "-o", tmp_path / "updated").json()["changes"]
    assert (changes["added"], changes["updated"]) == (1, 1)
    changes = run_cli("catalog", tmp_path / "updated", *options, "-o", tmp_path / "again").json()["changes"]
    assert (changes["added"], changes["updated"]) == (0, 0)
    run_cli("verify", tmp_path / "again", *QUICK_VERIFY_OPTIONS)

    embeddings = genrec_deploy.load(tmp_path / "again").tables
    copy, original = embeddings.item_embeddings.take_rows(embeddings.ids.find_rows(["copy", str(rows[-2][0])]))
    np.testing.assert_array_equal(copy, original)

    (tmp_path / "items.csv").write_text('item,genres,embedding\n1,drama,"[1, 2]"')
    message = run_cli_expecting_error("catalog", pooled_bundle, *options, "-o", tmp_path / "short")
    assert "a vector of 24 numbers" in message


def test_warm_start_adds_a_genre_and_keeps_the_values_of_absent_items(
    pooled_ranker, model, pooled_impressions, item_columns, tmp_path
):
    directory = shutil.copytree(pooled_impressions.parent, tmp_path / "data")
    columns = {name: values[1:-1] for name, values in item_columns.items()}  # only the first of these is in the log
    columns["genres"][:50] = ["a new genre"] * 50
    pq.write_table(pa.table(columns), directory / "items.parquet")
    options = ("--data", directory / "impressions.toml", "--from", pooled_ranker, "-o", tmp_path / "ranker")
    run_cli("train", pooled_ranker.parent / "ranker.toml", *options)

    updated = genrec_deploy.load(tmp_path / "ranker")
    assert updated.tables.vocabularies.values["genres"] == [*model.tables.vocabularies.values["genres"], "a new genre"]
    absent_values = {name: [values[0], values[-1]] for name, values in item_columns.items()}
    absent_values["genres"] = [genres.split("|") if genres else [] for genres in absent_values["genres"]]
    expected_scores = score_candidates(updated, absent_values)
    np.testing.assert_allclose(score_candidates(updated, absent_values["item"]), expected_scores, atol=1e-5)
