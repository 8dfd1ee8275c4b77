"""How `--column`, `--encoding` and `--first-id` reach their files, from the command line and from a recipe."""

import json

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import genrec_deploy
from genrec_deploy.artifacts.config_files import read_toml
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.pipeline.recipe.digest import compute_digest
from genrec_deploy.pipeline.recipe.plan import RecipePlan
from genrec_deploy.pipeline.recipe.schema import Recipe
from genrec_deploy.pipeline.recipe.steps.base import RunContext
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.training import job
from genrec_deploy.training.config import RunOptions
from tests.support import build_random_model, run_cli, run_cli_expecting_error, save_model

ITEM_COUNT = 20
CODES = [[index % 5, index // 5, 0, 0] for index in range(ITEM_COUNT)]
ITEM_IDS = [f"é{index}" for index in range(ITEM_COUNT)]
DATA_TABLE = """
[data]
log = "log.csv"
catalog = "catalog.csv"
columns = { item = "bought", catalog_item = "pid", codes = "path" }
encoding = "utf-16"
"""


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    """Change to a directory with a log and a catalog, in UTF-16 and with different names for the item column."""
    monkeypatch.chdir(tmp_path)
    rows = [f"{item},{'-'.join(map(str, codes))}" for item, codes in zip(ITEM_IDS, CODES, strict=True)]
    (tmp_path / "catalog.csv").write_text("\n".join(["pid,path", *rows]), encoding="utf-16")
    rows = [f"{index % 4},{item},{1_700_000_000 + index}" for index, item in enumerate(ITEM_IDS)]
    (tmp_path / "log.csv").write_text("\n".join(["user,bought,time", *rows]), encoding="utf-16")


@pytest.fixture
def t5_path(tmp_path):
    config = T5Config(vocab_size=1025, d_model=8, d_ff=8, d_kv=4, num_heads=2, num_layers=1)
    state_dict = T5ForConditionalGeneration(config).state_dict()
    torch.save({f"model.{key}": tensor for key, tensor in state_dict.items()}, tmp_path / "t5.pt")
    return tmp_path / "t5.pt"


@pytest.fixture
def read_training_catalog(monkeypatch):
    """Return a function that runs `train` until it has read its inputs, and returns the catalog."""
    catalogs = []

    def prepare_inputs(training_job, *_):
        training_job.prepare_inputs(RunOptions(), None)
        catalogs.append(training_job.assets.catalog)
        raise InputError("the inputs are read")

    def run_train(*options):
        assert "the inputs are read" in run_cli_expecting_error("train", "tiger-small", "-o", "teacher", *options)
        return catalogs.pop()

    monkeypatch.setattr(job, "run_training_job", prepare_inputs)
    return run_train


def plan_steps(directory, recipe_text):
    (directory / "recipe.toml").write_text(recipe_text)
    context = RunContext(read_toml(Recipe, directory / "recipe.toml"), directory, directory / "run")
    return {step.name: step for step in RecipePlan(context).steps}


def assert_has_codes(catalog, item_ids=ITEM_IDS):
    assert catalog.codes[catalog.ids.find_rows(item_ids)].tolist() == CODES


def test_inspect_reads_the_columns_that_its_errors_advise():
    command = ("inspect", "catalog.csv", "--encoding", "utf-16")
    assert "Pass --column catalog_item=NAME" in run_cli_expecting_error(*command)
    command += ("--column", "catalog_item=pid")
    assert "pass --column codes=NAME" in run_cli_expecting_error(*command)
    assert run_cli(*command, "--column", "codes=path", "--json").json()["catalogue"]["semantic_ids"] == ITEM_COUNT


def test_inspect_distinguishes_a_tensor_from_weights(t5_path):
    torch.save(torch.tensor(CODES).T, "codes.pt")
    assert run_cli("inspect", "codes.pt", "--json").json()["catalogue"]["items"] == ITEM_COUNT
    assert "import" in run_cli_expecting_error("inspect", t5_path)


def test_item_role_names_the_catalog_column_in_an_import_without_data(t5_path, tmp_path):
    options = ("--column", "item=pid", "--column", "codes=path", "--column", "user=unused", "--encoding", "utf-16")
    run_cli("import", t5_path, "--layout", "plain", "--catalog", "catalog.csv", "-o", "teacher", *options)
    assert_has_codes(Catalog.load(tmp_path / "teacher"))
    options = ("--data", "log.csv", "--column", "item=bought", "--encoding", "utf-16")
    assert run_cli("evaluate", "teacher", *options, "--json").json()["cases"] == 4


def test_train_divides_the_columns_between_the_log_and_the_catalog(read_training_catalog):
    options = ("--column", "item=bought", "--column", "catalog_item=pid", "--column", "codes=path")
    catalog = read_training_catalog("--data", "log.csv", "--catalog", "catalog.csv", "--encoding", "utf-16", *options)
    assert_has_codes(catalog)


def test_train_numbers_the_items_of_a_tensor_from_first_id(read_training_catalog, tmp_path):
    torch.save(torch.tensor(CODES), "codes.pt")
    item_ids = [str(index + 1) for index in range(ITEM_COUNT)]
    (tmp_path / "log.json").write_text(json.dumps({"a": item_ids}))
    assert_has_codes(read_training_catalog("--data", "log.json", "--catalog", "codes.pt", "--first-id", 1), item_ids)


def test_encoding_does_not_apply_to_a_catalog_that_tokenize_wrote(read_training_catalog, tmp_path):
    embeddings = json.dumps(dict(zip(ITEM_IDS, CODES, strict=True)), ensure_ascii=False)
    (tmp_path / "items.json").write_text(embeddings, encoding="utf-16")
    run_cli("tokenize", "items.json", "-o", "tokenized.json", "--encoding", "utf-16")
    options = ("--column", "item=bought", "--encoding", "utf-16")
    catalog = read_training_catalog("--data", "log.csv", "--catalog", "tokenized.json", *options)
    assert catalog.ids.find_rows(ITEM_IDS).tolist() == list(range(ITEM_COUNT))


def test_predict_and_expected_responses_are_read_in_the_encoding(t5_path, tmp_path):
    command = ("import", t5_path, "--layout", "plain", "--catalog", "catalog.csv", "--encoding", "utf-16")
    command += ("--column", "item=pid", "--column", "codes=path")
    run_cli(*command, "-o", "teacher")
    request = {"history": ["é1", "è"]}
    requests_path = tmp_path / "requests.jsonl"
    requests_path.write_text(json.dumps(request, ensure_ascii=False), encoding="utf-16")
    predict_command = ("predict", "teacher", "--requests", requests_path, "--encoding")
    response = run_cli(*predict_command, "utf-16").json()
    assert response["unknown"] == ["è"]
    assert "is not ascii text" in run_cli_expecting_error(*predict_command, "ascii")

    requests_path.write_text(json.dumps(request | response, ensure_ascii=False), encoding="utf-16")
    assert run_cli(*command, "-o", "copy", "--expected", requests_path, "--json").json()["expected"]["overlap"] == 1


def test_catalog_update_numbers_the_items_of_a_tensor_from_first_id(tmp_path):
    model = genrec_deploy.load(
        save_model(tmp_path / "teacher", *build_random_model("teacher", CODES[:10], [5, 4, 2, 2]))
    )
    torch.save(torch.tensor(CODES[1:]).T, "codes.pt")
    source = CatalogSource(tmp_path / "codes.pt", first_id=1)
    _, diff = get_family("retrieval").export.update_catalog(model, source, {})
    assert (diff.added, diff.withdrawn, diff.recoded) == (10, 1, 0)


def test_unknown_encoding_is_rejected_before_any_file_is_read():
    assert "'klingon' is not a text encoding" in run_cli_expecting_error("inspect", "missing", "--encoding", "klingon")


def test_recipe_imports_a_teacher_with_the_settings_of_its_data_table(t5_path, tmp_path):
    steps = plan_steps(tmp_path, 'student = []\nteacher = { file = "t5.pt", layout = "plain" }' + DATA_TABLE)
    steps["evaluate teacher"].check()
    steps["teacher"].run(can_warm_start=False)
    assert_has_codes(Catalog.load(tmp_path / "run/teacher"))
    assert steps["evaluate teacher"].run(can_warm_start=False)["cases"] == 4


@pytest.mark.parametrize(
    ("recipe_text", "step_name"),
    [
        ('teacher = { preset = "tiger-small" }' + DATA_TABLE, "teacher"),
        ('teacher = { file = "t5.pt" }' + DATA_TABLE, "teacher"),
        ('[tokenize]\nfile = "items.csv"\nencoding = "utf-16"', "tokenize"),
    ],
    ids=["train", "import", "tokenize"],
)
def test_another_encoding_changes_the_cache_key(tmp_path, recipe_text, step_name):
    original_step = plan_steps(tmp_path, recipe_text)[step_name]
    changed_step = plan_steps(tmp_path, recipe_text.replace("utf-16", "cp1252"))[step_name]
    assert compute_digest(original_step.cache_key) != compute_digest(changed_step.cache_key)


@pytest.mark.parametrize(
    ("data_table", "expected_message"),
    [
        (DATA_TABLE.replace("utf-16", "klingon"), "data.encoding: 'klingon' is not a text encoding"),
        (DATA_TABLE + "first_id = 1", "An imported teacher's layout sets first_item"),
        ('\ndata = { generate = { users = 10, items = 10 }, encoding = "gbk" }', "remove encoding"),
    ],
    ids=["unknown-encoding", "first-id", "generated"],
)
def test_invalid_read_setting_in_a_recipe_is_rejected(tmp_path, data_table, expected_message):
    with pytest.raises(InputError, match=expected_message):
        plan_steps(tmp_path, 'teacher = { file = "t5.pt" }' + data_table)
