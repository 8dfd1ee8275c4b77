"""Tests of ranker training: model quality, data leakage, gradient accumulation and input validation."""

import copy
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import genrec_deploy
from genrec_deploy.core import devices
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.config import MISSING_ROW, UNKNOWN_ROW
from genrec_deploy.ranking.family import RANKING
from genrec_deploy.ranking.modeling.routing import record_routing
from genrec_deploy.ranking.modeling.sort import Sort
from genrec_deploy.training.config import RunOptions, TrainingConfig
from genrec_deploy.training.optimizer import Optimizer
from genrec_deploy.training.trainer import train_module
from tests.support import build_ranking_task, run_cli, run_cli_expecting_error


@pytest.fixture
def force_fp32_training(monkeypatch):
    """Train in fp32 even on a device that supports bf16."""
    monkeypatch.setattr(devices, "get_training_precision", lambda _device: "fp32")


def stack_routing_biases(task):
    """Return a copy of the routers' biases, with shape (layers, experts)."""
    return torch.stack([router.bias for router in task.routers])


def test_trained_ranker_beats_the_item_rate_baseline(ranker, impressions):
    metrics = run_cli("evaluate", ranker, "--data", impressions, "--json").json()
    assert metrics["auc"]["click"] > metrics["item_rate"]["click"] + 0.08
    assert metrics["user_auc"]["click"] > 0.55
    assert 0 < metrics["log_loss"]["click"] < 0.66
    assert metrics["scenes"].keys() == {"home", "search"}
    assert sum(scene["rows"] for scene in metrics["scenes"].values()) == metrics["rows"]
    assert "AUC in scene 'home'" in run_cli("evaluate", ranker, "--data", impressions).stdout


def test_checkpoint_records_training_statistics(ranker):
    origin = run_cli("inspect", ranker, "--json").json()["origin"]
    assert origin["training"]["gflops_per_second"] > 0
    assert np.min(origin["expert_load"]) > 0.1
    pretraining_losses = origin["pretraining"]["training_loss"]
    assert pretraining_losses[-1] < pretraining_losses[0]


def test_pretrained_embeddings_are_frozen_while_unknown_and_missing_embeddings_train(ranker):
    trained = genrec_deploy.load(ranker).module
    torch.manual_seed(0)
    initial = Sort(trained.config, with_item_table=False)
    assert trained.items.norm(dim=1).std() < 1e-6  # pre-training rescales every row to the same norm

    features = trained.config.inputs.features
    missing_rows = [feature.offset + MISSING_ROW for feature in features]
    unknown_rows = [feature.offset + UNKNOWN_ROW for feature in features if feature.edges is None]
    row_changes = (trained.features - initial.features).abs().amax(1)
    assert (row_changes[missing_rows + unknown_rows] > 0).all()
    assert not torch.equal(trained.network.unknown_item, initial.network.unknown_item)


def test_shuffled_labels_give_chance_auc(data_directory, rewrite_impressions, tmp_path):
    def shuffle_labels(rows):
        """Permute the (click, purchase) pairs, and set each purchase time to the impression's time."""
        label_pairs = random.Random(0).sample([row[4:6] for row in rows], len(rows))
        return [[*row[:4], *labels, row[2]] for row, labels in zip(rows, label_pairs, strict=True)]

    spec_path = rewrite_impressions(train=shuffle_labels, test=shuffle_labels)
    checkpoint = tmp_path / "checkpoint"
    run_cli("train", data_directory / "ranker.toml", "--data", spec_path, "--epochs", 2, "-o", checkpoint)
    metrics = run_cli("evaluate", checkpoint, "--data", spec_path, "--json").json()
    assert metrics["auc"]["click"] == pytest.approx(0.5, abs=0.03)


def test_trained_weights_do_not_depend_on_the_test_split(data_directory, ranker, rewrite_impressions, tmp_path):
    def replace_rows(rows):
        """Give every row a new item, a new scene, and a time before all training rows."""
        return [[row[0], "new", "1700000000", "tv", "1", "0", ""] for row in rows]

    spec_path = rewrite_impressions(test=replace_rows)
    checkpoint = tmp_path / "checkpoint"
    run_cli("train", data_directory / "ranker.toml", "--data", spec_path, "-o", checkpoint)
    actual = load_file(checkpoint / "weights.safetensors")
    expected = load_file(ranker / "weights.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("force_fp32_training")
def test_accumulated_gradients_equal_full_batch_gradients(ranker, impressions, monkeypatch):
    model = genrec_deploy.load(ranker)
    samples = RANKING.evaluation.load_eval_set(DataSource(impressions), model, max_requests=30)
    gradients_by_step = []

    def record_gradients(parameters, _max_norm):
        gradients_by_step.append([parameter.grad.clone() for parameter in parameters])

    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", record_gradients)
    for micro_batch in (None, 7):
        module = copy.deepcopy(model.module)
        task = build_ranking_task(module, samples)
        for router in task.routers:
            router.balance_rate = 0
        initial_biases = stack_routing_biases(task)
        config = TrainingConfig(epochs=1, batch_size=30, micro_batch=micro_batch, learning_rate=0.1, weight_decay=0)
        train_module(module, task, task, config, RunOptions())
        assert torch.equal(stack_routing_biases(task), initial_biases)  # `balance_rate = 0` took effect

    full_batch_gradients, accumulated_gradients = gradients_by_step
    torch.testing.assert_close(full_batch_gradients, accumulated_gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.usefixtures("force_fp32_training")
@pytest.mark.parametrize("micro_batch", [None, 5])
def test_routing_bias_is_updated_once_per_step_from_the_full_batch_load(ranker, impressions, micro_batch):
    model = genrec_deploy.load(ranker)
    samples = RANKING.evaluation.load_eval_set(DataSource(impressions), model)
    task = build_ranking_task(model.module, samples)
    batch = np.arange(40)
    with record_routing(model.module) as record, torch.no_grad():
        task.compute_loss(batch)
    loads = np.array(record.loads)
    initial_biases = stack_routing_biases(task)

    config = TrainingConfig(epochs=1, batch_size=40, micro_batch=micro_batch, learning_rate=1, weight_decay=0)
    Optimizer(model.module.train(), task, config, "cpu").accumulate_gradients(batch)

    actual_update = stack_routing_biases(task) - initial_biases
    expected_update = 0.01 * np.sign(loads.mean(1, keepdims=True) - loads)  # 0.01 is the preset's `balance_rate`
    np.testing.assert_allclose(actual_update, expected_update, atol=1e-6)


def test_constant_label_is_rejected(rewrite_impressions, tmp_path):
    spec_path = rewrite_impressions(train=lambda rows: [[*row[:5], "0", ""] for row in rows])
    message = run_cli_expecting_error("train", "sort-small", "--data", spec_path, "-o", tmp_path / "checkpoint")
    assert '"purchase" is 0 in every training row' in message


def test_invalid_train_arguments_are_rejected(impressions, log_path, tmp_path):
    def get_train_error(*arguments):
        return run_cli_expecting_error("train", *arguments, "-o", tmp_path / "checkpoint")

    assert "not a TOML file" in get_train_error("sort-small", "--data", log_path)
    assert "Remove --catalog" in get_train_error("sort-small", "--data", impressions, "--catalog", log_path)
    assert "Pass them as --catalog" in get_train_error("tiger-small", "--data", log_path)
    assert "16384" in get_train_error("sort-small", "--data", impressions, "--max-history", 20_000)


def test_evaluate_rejects_data_that_lacks_a_trained_feature(ranker, rewrite_impressions):
    spec_path = rewrite_impressions()
    spec_path.write_text(spec_path.read_text().replace('features = ["scene"]', ""))
    assert 'reads "scene" as a category' in run_cli_expecting_error("evaluate", ranker, "--data", spec_path)
