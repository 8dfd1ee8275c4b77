"""Tests of `verify` on ranking bundles: parity with eager PyTorch, near-tied routing, and the quality gates."""

import functools

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.ranking.evaluation import comparison, metrics
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.eager import EagerRanker
from genrec_deploy.ranking.modeling import routing
from tests.support import QUICK_VERIFY_OPTIONS, RANKER_LIMITS, copy_and_modify_artifact, run_cli

pytestmark = pytest.mark.usefixtures("private_temp_directory")

FP32_TOLERANCE = comparison.TOLERANCES["fp32"]
SCORE_MISMATCH_MESSAGE = "from eager's"


def run_verify(bundle, *options, code=4):
    """Verify `bundle`, assert the exit code, and return the bundle's entry in the report."""
    report = run_cli("verify", bundle, *options, *QUICK_VERIFY_OPTIONS, "--json", code=code).json()
    return report["bundles"][0]


def make_weight_modifier(key_prefix, transform):
    """Return a `modify` function that applies `transform` to each tensor whose key starts with `key_prefix`."""

    def modify_weights(directory, _manifest):
        path = directory / "weights.safetensors"
        weights = load_file(path)
        modified = {
            key: transform(tensor).contiguous() for key, tensor in weights.items() if key.startswith(key_prefix)
        }
        save_file(weights | modified, path)

    return modify_weights


def make_config_modifier(name, increment):
    """Return a `modify` function that adds `increment` to the `SortConfig` field `name`."""

    def modify_config(_directory, manifest):
        sort_config = manifest.config["sort"]
        sort_config = sort_config | {name: sort_config[name] + increment}
        return manifest.model_copy(update={"config": manifest.config | {"sort": sort_config}})

    return modify_config


def make_expert_swapper(layer):
    """Return a `modify` function that swaps the first two routed experts of `layer`."""
    keys = (f"network.blocks.{layer}.experts.up", f"network.blocks.{layer}.experts.down")
    return make_weight_modifier(keys, lambda weight: weight[[1, 0, 2, 3]])


MUTATIONS = {
    "wider_window": make_config_modifier("window", 1),
    "narrower_window": make_config_modifier("window", -1),
    "longer_tail": make_config_modifier("tail", 1),
    "less_query_pruning": make_config_modifier("keep", 2),
    "swapped_first_layer_experts": make_expert_swapper(0),
    "swapped_last_layer_experts": make_expert_swapper(1),
    "shifted_event_projection": make_weight_modifier("network.event.0", lambda weight: weight + 0.001),
    "shifted_head_bias": make_weight_modifier("network.head.2.bias", lambda bias: bias + 0.001),
    "nan_final_norm": make_weight_modifier("network.norm", lambda gain: gain * np.nan),
    "scaled_last_item_embedding": make_weight_modifier("items", lambda rows: torch.cat([rows[:-1], rows[-1:] * 2])),
}


@pytest.fixture(scope="module")
def ranker_bundle(ranker, export_bundle):
    """The fp32 ONNX bundle of `ranker`."""
    return export_bundle(ranker, "onnx", *RANKER_LIMITS)


@pytest.fixture(scope="module")
def verify_mutation(ranker, ranker_bundle, tmp_path_factory):
    """A function that returns the parity report against a mutated checkpoint. It runs once for each mutation."""

    @functools.cache
    def get_parity_report(mutation_name):
        destination = tmp_path_factory.mktemp("mutation") / "checkpoint"
        checkpoint = copy_and_modify_artifact(ranker, destination, MUTATIONS[mutation_name])
        return run_verify(ranker_bundle, "--checkpoint", checkpoint)["parity"]

    return get_parity_report


@pytest.fixture(scope="module", params=["onnx", "aoti"])
def target_bundle(request, ranker, export_bundle):
    """The fp32 bundle of `ranker` for each CPU target.

    The module scope runs the export before `private_temp_directory` takes effect. Inductor caches its precompiled
    headers in the temporary directory, and would otherwise compile them again.
    """
    return export_bundle(ranker, request.param, *RANKER_LIMITS)


def test_trained_ranker_passes_verify(target_bundle, impressions):
    result = run_verify(target_bundle, "--data", impressions, code=0)
    assert 0 < result["parity"]["worst_error"] < 1e-4
    assert result["parity"]["real_requests"] > 500
    assert result["latency"]["prefix_cache_hit_ms"] > 0
    quality_metrics = result["quality"]["figures"]
    assert quality_metrics["bundle"] == pytest.approx(quality_metrics["checkpoint"], abs=1e-4)


@pytest.mark.parametrize(
    ("mutation_name", "message"),
    [
        ("wider_window", SCORE_MISMATCH_MESSAGE),
        ("narrower_window", SCORE_MISMATCH_MESSAGE),
        ("longer_tail", SCORE_MISMATCH_MESSAGE),
        ("less_query_pruning", SCORE_MISMATCH_MESSAGE),
        ("swapped_first_layer_experts", SCORE_MISMATCH_MESSAGE),
        ("swapped_last_layer_experts", SCORE_MISMATCH_MESSAGE),
        ("shifted_head_bias", SCORE_MISMATCH_MESSAGE),
        ("nan_final_norm", "checkpoint's scores are NaN"),
        ("scaled_last_item_embedding", "embedding is not the checkpoint's"),
    ],
)
def test_mutated_checkpoint_fails_parity(verify_mutation, mutation_name, message):
    assert message in verify_mutation(mutation_name)["failures"][0]


@pytest.mark.parametrize(
    ("mutation_name", "expected_stage"),
    [
        ("shifted_event_projection", "layer 1's keys and values"),
        ("swapped_first_layer_experts", "layer 2's keys and values"),
        ("swapped_last_layer_experts", "the logits"),
    ],
)
def test_parity_report_names_the_first_diverging_stage(verify_mutation, mutation_name, expected_stage):
    assert verify_mutation(mutation_name)["first_parts_at"] == expected_stage


def test_random_init_gives_varied_scores_that_depend_on_every_layer(load_random_ranker):
    """Otherwise a parity check on an untrained checkpoint could not detect a faulty layer."""
    model = load_random_ranker(layers=4)
    requests = generate_requests(model, [(40, 64)])
    (original_response,) = model.predict(requests)
    assert all(np.std(scores) > 0.05 for scores in original_response["scores"].values())

    for block in model.module.network.blocks:
        for weight in (block.attention.out.weight, block.experts.down):
            weight.data *= 1.01
            result = comparison.compare_responses(model.predict(requests), [original_response])
            assert result.compute_error() > FP32_TOLERANCE.worst
            weight.data /= 1.01


class ReroutedRanker:
    """Wraps an eager ranker, and flips the expert selection that has the smallest margin."""

    def __init__(self, eager):
        self.eager = eager
        self.encoder = eager.encoder

    def predict(self, requests):
        with routing.record_routing(self.eager.module) as record:
            self.eager.predict(requests)
        closest_tie = min(record.near_ties, key=record.near_ties.get)
        with routing.record_routing(self.eager.module, [closest_tie]):
            return self.eager.predict(requests)


def test_flipped_expert_selection_passes_only_if_near_tied_and_rare(load_random_ranker, monkeypatch):
    eager = load_random_ranker(layers=1)
    rerouted = ReroutedRanker(eager)
    case = ParityCase("single request", generate_requests(eager, [(5, 40)]))
    monkeypatch.setattr(routing, "NEAR_TIE_MARGIN", 0.02)
    rerouted_responses = rerouted.predict(case.requests)

    # A near-tie does not fail its row, but 3 of 120 scores exceed the limit on the rerouted fraction.
    rerouted_result = comparison.compare_case(rerouted, eager, case, FP32_TOLERANCE)
    assert rerouted_result.rerouted_count == 3
    assert not rerouted_result.get_row_failures(FP32_TOLERANCE)
    failures = rerouted_result.list_failures(FP32_TOLERANCE)
    assert "2.50% of the scores match only with a near-tied expert flipped" in failures[0]

    # With 13 more cases that match exactly, the fraction is within the limit.
    exact_result = comparison.compare_case(eager, eager, case, FP32_TOLERANCE)
    merged_result = ParityResult.merge_results([rerouted_result] + [exact_result] * 13)
    assert not merged_result.list_failures(FP32_TOLERANCE)

    # The same responses fail once the selection does not count as a near-tie.
    monkeypatch.setattr(routing, "NEAR_TIE_MARGIN", 1e-9)
    monkeypatch.setattr(rerouted, "predict", lambda _requests: rerouted_responses)
    failures = comparison.compare_case(rerouted, eager, case, FP32_TOLERANCE).list_failures(FP32_TOLERANCE)
    assert SCORE_MISMATCH_MESSAGE in failures[0]


def test_shifted_mean_prediction_fails_the_quality_gate(ranker_bundle, impressions, monkeypatch):
    """A constant logit offset changes no AUC, so only the gate on the mean prediction can detect it."""
    compute_logits = metrics.compute_logits

    def compute_shifted_logits(model, eval_set):
        offset = 0 if isinstance(model, EagerRanker) else 0.05
        return compute_logits(model, eval_set) + offset

    monkeypatch.setattr(metrics, "compute_logits", compute_shifted_logits)
    result = run_verify(ranker_bundle, "--data", impressions)
    assert "click: the mean prediction is +" in result["quality"]["failures"][0]


# The columns of a row are user, item, time, scene, click, purchase and purchase_time.
def truncate_rows(rows):
    return rows[:50]


def remove_purchases(rows):
    return [[*row[:5], "0", ""] for row in rows]


def replace_items_with_unknown_ids(rows):
    return [[user, f"secret{item}", *cells] for user, item, *cells in rows]


def scramble_clicks(rows):
    return [[*row[:4], str(index * index % 7 % 2), *row[5:]] for index, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("transform_rows", "message"),
    [
        (truncate_rows, "too few to measure AUC"),
        (remove_purchases, "purchase: 0 positive"),
        (replace_items_with_unknown_ids, "that the model does not know"),
        (scramble_clicks, "better than chance"),
    ],
)
def test_uninformative_test_data_fails_the_quality_gate(ranker_bundle, rewrite_impressions, transform_rows, message):
    result = run_verify(ranker_bundle, "--data", rewrite_impressions(test=transform_rows))
    assert message in " ".join(result["quality"]["failures"])
    assert "secret" not in str(result)  # a report contains no item IDs from the data
