"""The `tokenize` command, which assigns semantic IDs to items from their embeddings or their text."""

import json

import duckdb
import numpy as np
import pytest

from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.tokenizers import rq_vae, tokenize
from genrec_deploy.retrieval.tokenizers.items import read_items
from tests.support import run_cli, run_cli_expecting_error

ITEM_COUNT = 400
CLUSTER_COUNT = 6
WIDTH = 12
CODEBOOK_OPTIONS = ("--codebook-size", CLUSTER_COUNT, "--digits", 2)


def generate_clustered_embeddings():
    """Return each item's cluster and embedding. The first four items are identical."""
    rng = np.random.default_rng(0)
    clusters = rng.integers(CLUSTER_COUNT, size=ITEM_COUNT)
    centers = rng.normal(size=(CLUSTER_COUNT, WIDTH))
    embeddings = centers[clusters] + 0.2 * rng.normal(size=(ITEM_COUNT, WIDTH))
    clusters[1:4] = clusters[0]
    embeddings[1:4] = embeddings[0]
    return clusters, embeddings.astype(np.float32)


CLUSTERS, EMBEDDINGS = generate_clustered_embeddings()


@pytest.fixture
def embeddings_path(tmp_path):
    path = tmp_path / "items.npy"
    np.save(path, EMBEDDINGS)
    return path


def run_tokenize(input_path, *options):
    """Write catalog.json beside `input_path`. Return its contents and the command's JSON result."""
    catalog_path = input_path.with_name("catalog.json")
    result = run_cli("tokenize", input_path, "-o", catalog_path, "--force", "--json", *options).json()
    return json.loads(catalog_path.read_text()), result


def count_semantic_ids(catalog):
    return len({tuple(codes) for codes in catalog.values()})


def assert_one_first_code_per_cluster(catalog):
    pairs = {(cluster, codes[0]) for cluster, codes in zip(CLUSTERS, catalog.values(), strict=False)}
    assert len(pairs) == CLUSTER_COUNT


def compute_mean_cosines(embeddings, clusters):
    """Return the mean cosine similarity of distinct items within a cluster, and across clusters."""
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)
    cosines = unit_vectors @ unit_vectors.T
    is_same_cluster = clusters[:, None] == clusters
    is_same_item = np.eye(len(embeddings), dtype=bool)
    return {
        "same_first_code": cosines[is_same_cluster & ~is_same_item].mean(),
        "other": cosines[~is_same_cluster].mean(),
    }


@pytest.mark.parametrize("method", ["rq-kmeans", "rq-vae"])
def test_semantic_ids_are_unique_and_stable_when_items_are_added(embeddings_path, tmp_path, monkeypatch, method):
    monkeypatch.setattr(rq_vae, "MAX_EPOCHS", 40)
    np.save(embeddings_path, EMBEDDINGS[:300])
    catalog, result = run_tokenize(embeddings_path, *CODEBOOK_OPTIONS, "--method", method)
    assert count_semantic_ids(catalog) == 300
    assert result["catalogue"]["semantic_ids"] == 300
    assert [catalog[str(row)][-1] for row in range(4)] == [0, 1, 2, 3]
    assert result["most_on_one_id"] >= 4
    assert_one_first_code_per_cluster(catalog)
    assert result["cosine"] == pytest.approx(compute_mean_cosines(EMBEDDINGS[:300], CLUSTERS[:300]), abs=1e-4)

    # Items 0-99 are absent, 100-299 have other embeddings, 300-399 are new, and 400 is a new duplicate of item 0.
    np.save(embeddings_path, np.vstack([-EMBEDDINGS[100:300], EMBEDDINGS[300:], EMBEDDINGS[:1]]))
    updated_catalog, result = run_tokenize(embeddings_path, "--from", tmp_path / "catalog.json", "--first-id", 100)
    assert result["new_items"] == 101
    assert catalog.items() <= updated_catalog.items()
    assert count_semantic_ids(updated_catalog) == 401
    assert updated_catalog["400"][:-1] == catalog["0"][:-1]
    assert_one_first_code_per_cluster(updated_catalog)


def test_each_embedding_format_gives_the_same_catalog(embeddings_path, tmp_path):
    item_ids = [f"{row:03}" for row in range(ITEM_COUNT)]
    (tmp_path / "ids.txt").write_text("\n".join(item_ids) + "\n\n")
    expected, _ = run_tokenize(embeddings_path, *CODEBOOK_OPTIONS, "--ids", tmp_path / "ids.txt")
    assert list(expected) == item_ids

    directory = tmp_path / "formats"
    directory.mkdir()
    vectors_by_item = dict(zip(item_ids, EMBEDDINGS.tolist(), strict=True))
    records_by_item = {item: {"title": "x", "Embedding": vector} for item, vector in vectors_by_item.items()}
    (directory / "lists.json").write_text(json.dumps(vectors_by_item))
    (directory / "records.json").write_text(json.dumps(records_by_item))

    query = 'SELECT unnest($1) AS "Item ID", unnest($2)::FLOAT[] AS embedding'
    table = duckdb.sql(query, params=[item_ids, EMBEDDINGS.tolist()])
    table.to_parquet(str(directory / "list_column.parquet"))
    table.to_csv(str(directory / "list_column.csv"))
    dimension_columns = ", ".join(f"embedding[{i + 1}] AS dim_{i}" for i in range(WIDTH))
    table.project(f"#1, {dimension_columns}").to_csv(str(directory / "dimension_columns.csv"))
    csv_text = (directory / "dimension_columns.csv").read_text()
    (directory / "decimal_commas.csv").write_text(csv_text.replace(",", ";").replace(".", ","))

    for input_path in sorted(directory.iterdir()):
        actual, _ = run_tokenize(input_path, *CODEBOOK_OPTIONS)
        assert actual == expected, input_path.name


def test_similar_texts_share_a_first_code(tmp_path, download_model, monkeypatch):
    products = ("electric guitar", "printer ink")
    titles = [f"{adjective} {product}" for product in products for adjective in ("red", "new", "cheap")]
    records = {f"item{row}": {"Title": title, "price": row} for row, title in enumerate(titles)}
    (tmp_path / "items.json").write_text(json.dumps(records))
    text_model = download_model("sentence-transformers/all-MiniLM-L6-v2")
    catalog, result = run_tokenize(tmp_path / "items.json", "--text-model", text_model)
    guitar_code = catalog["item0"][0]
    assert result["fields"] == ["Title"]
    assert [codes[0] == guitar_code for codes in catalog.values()] == [True, True, True, False, False, False]

    catalog_path = tmp_path / "catalog.json"
    new_items_path = tmp_path / "new.csv"
    new_items_path.write_text("sku;title;x1;x2\n007;bass guitar;1;2\n")
    updated_catalog, _ = run_tokenize(new_items_path, "--from", catalog_path)
    assert updated_catalog["007"][0] == guitar_code

    # Another probe text changes the fingerprint, as another text model would.
    monkeypatch.setattr(tokenize, "PROBE_TEXT", "an unrelated probe text")
    new_items_path.write_text("sku;title\n008;toner\n")
    message = run_cli_expecting_error("tokenize", new_items_path, "--from", catalog_path, "-o", catalog_path)
    assert "is not the text model" in message


def test_existing_catalog_is_not_overwritten_without_force(embeddings_path, tmp_path):
    catalog_path = tmp_path / "catalog"
    assert "Mean cosine" in run_cli("tokenize", embeddings_path, "-o", catalog_path).stdout
    assert run_cli("inspect", catalog_path, "--json").json()["catalogue"]["items"] == ITEM_COUNT
    message = run_cli_expecting_error("tokenize", embeddings_path, "-o", catalog_path)
    assert "--force gives every item a new ID" in message


def test_force_does_not_overwrite_an_unrelated_file(embeddings_path, tmp_path):
    unrelated_path = tmp_path / "unrelated.json"
    unrelated_path.write_text("{}")
    message = run_cli_expecting_error("tokenize", embeddings_path, "-o", unrelated_path, "--force")
    assert "replaces only what `tokenize` wrote" in message


def test_update_rejects_another_width_and_a_corrupt_tokenizer(embeddings_path, tmp_path):
    catalog_path = tmp_path / "catalog"
    run_cli("tokenize", embeddings_path, "-o", catalog_path)
    command = ("tokenize", embeddings_path, "--from", catalog_path, "--first-id", 1, "-o", tmp_path / "updated.json")

    np.save(embeddings_path, EMBEDDINGS[:, :5])
    assert "of width 5, but the tokenizer expects 12" in run_cli_expecting_error(*command)

    (tmp_path / "catalog.tokenizer.safetensors").write_bytes(b"x" * 99)
    assert "is damaged" in run_cli_expecting_error(*command)


@pytest.mark.parametrize(
    ("file_name", "contents", "expected_message"),
    [
        ("items.json", '{"a": [1, 2], "b": [1]}', "item 'b': its embedding is not a list of numbers as long"),
        ("items.json", '{"a": [1, 2], "b": [1, null]}', "item 'b': its embedding has an empty, NaN"),
        ("items.json", '{"a": [1, 2], "b": [1, 2]}', "every item has the same embedding"),
        ("items.json", '{"a": {"title": "x"}, "b": {"title": " "}}', "no text in title, such as 'b'"),
        ("items.csv", "item,x0,x1\na,1,2\nb,1,\n", "item 'b': its embedding has an empty, NaN"),
        ("items.csv", 'item,vector\na,"[1, 2]"\nb,invalid\n', "item 'b': its embedding is not a list"),
        ("items.csv", "item,x0,x1\na,1,2\na,1,3\n", "has the item 'a' twice"),
        ("items.csv", "item,price\na,1\n", "no embedding and no recognized text field"),
        ("items.npy", "text", "is not a .npy file"),
    ],
)
def test_invalid_items_are_rejected(tmp_path, file_name, contents, expected_message):
    input_path = tmp_path / file_name
    input_path.write_text(contents)
    assert expected_message in run_cli_expecting_error("tokenize", input_path, "-o", tmp_path / "catalog.json")
    assert not (tmp_path / "catalog.json").exists()


def test_unrelated_numbered_column_is_excluded_from_the_embedding(tmp_path):
    input_path = tmp_path / "items.csv"
    input_path.write_text("id,dim_0,dim_1,2024\na,0.5,0.25,500\n")
    items = read_items(DataSource(input_path), fields=(), ids_path=None, first_id=None)
    assert items.vectors.tolist() == [[0.5, 0.25]]


@pytest.mark.parametrize("header", ["x_0,x_1,v_0,v_1", "0,1,2,2024"])
def test_ambiguous_dimension_columns_are_rejected(tmp_path, header):
    input_path = tmp_path / "items.csv"
    input_path.write_text(f"id,{header}\na,1,2,3,4\n")
    message = run_cli_expecting_error("tokenize", input_path, "-o", tmp_path / "catalog.json")
    assert "not consecutive dimensions of one embedding" in message


def test_codes_are_balanced_for_high_dimensional_embeddings(tmp_path):
    rng = np.random.default_rng(0)
    input_path = tmp_path / "items.npy"
    np.save(input_path, rng.normal(size=(800, 256)) * rng.uniform(0.5, 1.5, (800, 1)))
    _, result = run_tokenize(input_path)
    quantizer_levels = result["catalogue"]["digits"][:3]
    assert max(level["share_on_one_code"] for level in quantizer_levels) <= 0.08
    assert result["colliding_items"] < 40
