"""The digests in existing run directories. If one changes, users' `go_on` recipes lose their warm start."""

import re

import pytest

from genrec_deploy.artifacts.config_files import read_toml
from genrec_deploy.pipeline.recipe.digest import compute_digest
from genrec_deploy.pipeline.recipe.plan import RecipePlan
from genrec_deploy.pipeline.recipe.schema import Recipe
from genrec_deploy.pipeline.recipe.steps.base import RunContext
from tests.support import ROOT

# Together, these presets nest every class in STORED_CLASS_NAMES.
FILES = {
    "recipe.toml": """
        seed = 7
        go_on = true
        data = { log = "log.csv", columns = { user = "buyer" }, split_at = "2024-03-01" }
        tokenize = { file = "items.parquet", digits = 2, text = "title", replace_items = true }
        teacher = { preset = "teacher.toml", max_history = 5 }
        student = { preset = "student.toml", epochs = 2, floor = 0.5 }
        ranker = { preset = "ranker.toml", generate = { users = 50, items = 20 } }
    """,
    "teacher.toml": """
        history = 6
        model = { width = 32, heads = 2, head_width = 16, hidden = 64, encoder_layers = 2, decoder_layers = 1 }
        training = { epochs = 6, batch_size = 128, learning_rate = 0.01, weight_decay = 0, optimizer = "muon" }
    """,
    "student.toml": """
        model = { heads = 2, inner = 32, hidden = 64, head_hidden = 64, encoder = { layers = 2, hidden = 48 } }
        distillation = { teacher_weight = 0.7, temperature = 1, floor = 0.85 }
        training = { epochs = 8, batch_size = 128, learning_rate = 0.01, weight_decay = 0.01 }
        encoder_training = { epochs = 2, batch_size = 128, learning_rate = 0.01, weight_decay = 0 }
    """,
    "ranker.toml": """
        family = "ranking"
        label_weights = { click = 2 }
        training = { epochs = 4, batch_size = 64, learning_rate = 0.005, weight_decay = 0.1 }

        [pretraining]
        layers = 1
        negatives = 32
        training = { epochs = 3, batch_size = 64, learning_rate = 0.01, weight_decay = 0.1 }

        [model]
        layers = 2
        width = 32
        heads = 2
        history = 40
        item_width = 8
        feature_width = 8
        head_hidden = 16
        window = 6
        tail = 4
        keep = 10
        experts = 4
        top_k = 2
        expert_width = 16
    """,
}
# The "settings" of each step in .genrec-deploy-run.
WARM_START_DIGESTS = {
    "tokenize": "dc65d75c761fd26e0f9b2cb705b4ee211c3fd42c06dbabc16d15d94550f34765",
    "teacher": "c424dd6e39ef87da8d27a44fbddc3055fa139ba2ee2f226a042f4a20dae76a8c",
    "student": "dacd5eeb646f7917cf34f6d3a9e15b58cd1f2c2636be3e05fb639f19fe84a2e4",
    "ranker": "54c04ac3c0992ba500dd302ad9be28ddea5a7ad2a9c69adaf6030471c2af5891",
}
# The part of its "keys" that does not depend on the input files or on the machine.
CACHE_KEY_DIGESTS = {
    "tokenize": "b8476c69861fabb97436a9e53a37431a4173b54461e2ac88c2518ccb5a80919b",
    "teacher": "055b4fb5387c78974795afab4ff3c975ef68467f7d74cbf67c6c91eede01face",
    "student": "9c1ef8e40ae2cb094342702ed56aacf280d5f04723d35523a7d6ae039d2a4197",
    "ranker": "54c04ac3c0992ba500dd302ad9be28ddea5a7ad2a9c69adaf6030471c2af5891",
}


@pytest.fixture
def steps_by_name(tmp_path):
    for filename, text in FILES.items():
        (tmp_path / filename).write_text(text)
    context = RunContext(read_toml(Recipe, tmp_path / "recipe.toml"), tmp_path, tmp_path / "run")
    return {step.name: step for step in RecipePlan(context).steps}


def test_warm_start_digests_match_existing_run_directories(steps_by_name):
    actual = {name: compute_digest(steps_by_name[name].warm_start_key) for name in WARM_START_DIGESTS}
    assert actual == WARM_START_DIGESTS


def test_cache_key_digests_match_existing_run_directories(steps_by_name):
    actual = {name: compute_digest(steps_by_name[name].cache_key) for name in CACHE_KEY_DIGESTS}
    assert actual == CACHE_KEY_DIGESTS


def test_tiger_base_keeps_the_warm_start_digest_of_its_12_epoch_version(tmp_path):
    preset_text = (ROOT / "genrec_deploy/retrieval/presets/tiger-base.toml").read_text()
    (tmp_path / "stored.toml").write_text(re.sub(r"(?m)^epochs = .*", "epochs = 12", preset_text))
    steps = []
    for preset in ("tiger-base", "stored.toml"):
        recipe = Recipe(data={"log": "log.csv", "catalog": "items.json"}, teacher={"preset": preset})
        plan = RecipePlan(RunContext(recipe, tmp_path, tmp_path / "run"))
        steps += [step for step in plan.steps if step.name == "teacher"]
    current, stored = steps
    assert compute_digest(current.cache_key) != compute_digest(stored.cache_key)
    assert compute_digest(current.warm_start_key) == compute_digest(stored.warm_start_key)


def test_value_without_stable_serialization_is_rejected():
    with pytest.raises(TypeError, match="object has no stable serialization"):
        compute_digest(object())
