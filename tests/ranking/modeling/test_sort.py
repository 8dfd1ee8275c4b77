"""Tests of the eager SORT module: parity with an independent reference, size, FLOP count and load balancing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from genrec_deploy.ranking.checkpoint import build_uninitialized_model
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.response_warnings import ResponseWarnings
from genrec_deploy.ranking.modeling.flops import count_forward_flops
from genrec_deploy.ranking.modeling.routing import record_routing
from genrec_deploy.ranking.presets import read_ranker_preset
from tests.ops.dense_reference import list_attended_keys
from tests.support import SORT_FEATURES_DISABLED, get_score_matrix


class ReferenceSort:
    """SORT in fp64, for one request without padding. It shares only the weights and the request encoder with `model`.

    A `name` parameter is the prefix of a submodule's keys in the state dict.
    """

    def __init__(self, model):
        self.config = model.config.sort
        self.encoder = model.encoder
        state_dict = model.module.state_dict()
        self.weights = {key.removeprefix("network."): tensor.double() for key, tensor in state_dict.items()}

    def compute_scores(self, request):
        """Return the probabilities, with shape (labels, candidates)."""
        config = self.config
        prefix = self.encoder.encode_prefix(request, ResponseWarnings())
        candidates = self.encoder.encode_candidates(request["candidates"], ResponseWarnings())
        prefix_tokens = self.embed_prefix(prefix)
        candidate_tokens = [self.embed_token(rows, "candidate") for rows in candidates.rows]
        candidate_count = len(candidate_tokens)
        max_prefix_length = len(prefix_tokens) - len(prefix.events) + config.history

        x = torch.stack(prefix_tokens + candidate_tokens)
        positions = torch.arange(len(x)).clamp(max=len(prefix_tokens))  # all candidates have the same position
        for layer in range(config.layers):
            name = f"blocks.{layer}"
            prefix_length = len(x) - candidate_count
            states = self.apply_rms_norm(x, f"{name}.attention_norm")
            x = x + self.compute_attention(states, positions, prefix_length, f"{name}.attention")

            # Query pruning reduces the maximum prefix length linearly, to `keep` at the last layer.
            if config.keep:
                max_kept_length = max_prefix_length - (max_prefix_length - config.keep) * (layer + 1) // config.layers
                pruned_count = max(prefix_length - max_kept_length, 0)
                x = x[pruned_count:]
                positions = positions[pruned_count:]

            states = self.apply_rms_norm(x, f"{name}.experts_norm")
            x = x + self.compute_feed_forward(states, f"{name}.experts")

        states = self.apply_rms_norm(x[-candidate_count:], "norm")
        hidden = self.apply_linear(states, "head.0").relu()
        return self.apply_linear(hidden, "head.2").sigmoid().T.numpy()

    def embed_prefix(self, prefix):
        """Return the list of tokens `[BOS; history; SEP; profile; SEP]`."""
        history = [self.embed_token(rows, "event") for rows in prefix.events]
        profile = [self.embed_token([row], "profile") for row in prefix.profile]
        if not self.config.special_tokens:
            return history + profile
        bos, sep = self.weights["special"]
        return [bos, *history, sep, *profile, sep]

    def embed_token(self, rows, name):
        """Project the concatenated embeddings of `rows`. The first row is the item's, except in a profile token."""
        if name == "profile":
            embeddings = list(self.weights["features"][rows])
        else:
            item_embedding = self.weights["items"][rows[0]] if rows[0] else self.weights["unknown_item"]
            embeddings = [item_embedding, *self.weights["features"][rows[1:]]]
        projected = self.apply_linear(torch.cat(embeddings), f"{name}.0")
        return self.apply_rms_norm(projected, f"{name}.1")

    def compute_attention(self, states, positions, prefix_length, name):
        """Return the attention output (tokens, width), computed one query at a time."""
        config = self.config
        token_count = len(states)
        q = self.apply_linear(states, f"{name}.q").view(token_count, config.heads, -1)
        k = self.apply_linear(states, f"{name}.k").view(token_count, config.heads, -1)
        v = self.apply_linear(states, f"{name}.v").view(token_count, config.heads, -1)
        if config.qk_norm:
            q = self.apply_rms_norm(q, f"{name}.q_norm")
            k = self.apply_rms_norm(k, f"{name}.k_norm")
        q = self.apply_rope(q, positions)
        k = self.apply_rope(k, positions)

        output = torch.empty_like(states)
        for query_index in range(token_count):
            key_indices = list_attended_keys(query_index, prefix_length, 0, config.window or token_count, config.tail)
            logits = (k[key_indices] * q[query_index]).sum(-1) / q.shape[-1] ** 0.5
            probabilities = logits.softmax(0)
            output[query_index] = (probabilities[..., None] * v[key_indices]).sum(0).flatten()
        if config.gate:
            output = output * self.apply_linear(states, f"{name}.gate").sigmoid()
        return self.apply_linear(output, f"{name}.out")

    def compute_feed_forward(self, states, name):
        """Return the output of the dense feed-forward, or of the shared and routed experts, one token at a time."""
        weights = self.weights
        dense_name = f"{name}.shared" if self.config.experts else name
        output = apply_swiglu(states, weights[f"{dense_name}.up.weight"].T, weights[f"{dense_name}.down.weight"].T)
        if not self.config.experts:
            return output

        routing_scores = (states @ weights[f"{name}.router.weight"].T).sigmoid()
        for token, scores in enumerate(routing_scores):
            biased_scores = scores + weights[f"{name}.router.bias"]
            selected_experts = biased_scores.argsort(descending=True)[: self.config.top_k]
            for expert in selected_experts:
                up_weight = weights[f"{name}.up"][expert]
                down_weight = weights[f"{name}.down"][expert]
                routing_weight = scores[expert] / scores[selected_experts].sum()
                output[token] += routing_weight * apply_swiglu(states[token], up_weight, down_weight)
        return output

    def apply_linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def apply_rms_norm(self, x, name):
        rms = (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
        return x / rms * self.weights[f"{name}.weight"]

    def apply_rope(self, x, positions):
        """Rotate `x` (tokens, heads, head_width), whose two halves are the real and imaginary parts."""
        half_width = x.shape[-1] // 2
        frequencies = self.config.rope_base ** (-torch.arange(half_width).double() / half_width)
        rotations = torch.exp(1j * positions[:, None, None] * frequencies)
        rotated = torch.complex(x[..., :half_width], x[..., half_width:]) * rotations
        return torch.cat([rotated.real, rotated.imag], -1)


def apply_swiglu(x, up_weight, down_weight):
    hidden_width = len(down_weight)
    projected = x @ up_weight
    gate = projected[..., :hidden_width]
    value = projected[..., hidden_width:]
    return (F.silu(gate) * value) @ down_weight


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param({}, id="all_features"),
        *(pytest.param({name: value}, id=f"no_{name}") for name, value in SORT_FEATURES_DISABLED.items()),
        pytest.param(SORT_FEATURES_DISABLED, id="no_features"),
    ],
)
def test_padded_batch_matches_the_reference(load_random_ranker, overrides):
    model = load_random_ranker(**overrides)
    reference = ReferenceSort(model)
    unknown_items_request = {"history": ["?"], "candidates": ["?", "7"]}
    requests = [*generate_requests(model, [(40, 3), (0, 1), (13, 5), (27, 2)]), unknown_items_request]
    for request, response in zip(requests, model.predict(requests), strict=True):
        np.testing.assert_allclose(get_score_matrix(response), reference.compute_scores(request), atol=1e-5)


@pytest.mark.parametrize(("preset", "expected_count"), [("sort-base", 85e6), ("sort-large", 685e6)])
def test_preset_parameter_count_matches_the_paper(load_random_ranker, preset, expected_count):
    config = RankingConfig(sort=read_ranker_preset(preset).model, inputs=load_random_ranker().config.inputs)
    network = build_uninitialized_model(config).network
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    assert parameter_count == pytest.approx(expected_count, rel=0.02)


def test_flop_count_matches_the_pytorch_counter(load_random_ranker):
    """The tolerance allows for the masked query-key pairs, which `count_forward_flops` excludes."""
    model = load_random_ranker(width=256, expert_width=128)
    with FlopCounterMode(display=False) as counter:
        model.predict(generate_requests(model, [(40, 9)]))
    flop_count = count_forward_flops(model.config, np.array([40]), np.array([9]))
    assert flop_count == pytest.approx(counter.get_total_flops(), rel=0.05)


@torch.no_grad()
def test_routing_bias_balances_the_load_and_ignores_padding(load_random_ranker):
    module = load_random_ranker(balance_rate=0.01).module
    router = module.network.blocks[0].experts.router.train()
    valid_count = 300
    valid_mask = torch.arange(2 * valid_count) < valid_count
    tokens = torch.randn(2 * valid_count, module.config.sort.width) + 1
    tokens[valid_count:] = tokens[0]  # all padding selects the same experts, so counting it would skew the load

    load_ranges = []
    for _ in range(200):
        with record_routing(router) as record:
            router(tokens, valid_mask)
        (load,) = record.loads
        assert load.sum() == valid_count * router.top_k
        load_ranges.append(np.ptp(load))
        router.update_bias(router.last_load)

    assert load_ranges[0] > 150
    assert np.mean(load_ranges[-20:]) < 50
