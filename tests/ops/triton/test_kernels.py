"""The Triton kernels. They run on the GPU if there is one, and otherwise under Triton's interpreter."""

import dataclasses
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.ops.dense_reference import (
    AttentionShape,
    assert_matches_reference_attention,
    draw_attention_shape,
    make_attention_inputs,
)
from tests.ops.experts_reference import ROUTING_CASES, RoutingCase, make_expert_inputs, run_reference_experts
from tests.support import DEVICE, ROOT, requires_no_gpu

pytest.importorskip("triton")

from genrec_deploy.core.graph import declare_lowerings
from genrec_deploy.ops import attention, beams, experts
from genrec_deploy.ops.triton import attention_kernel, beam_kernels, experts_kernel, top_k_kernel
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.catalog.trie import MASKED_SCORE, Trie
from genrec_deploy.retrieval.inference.filters import FilterCompiler, RequestFilter
from genrec_deploy.retrieval.modeling.search import run_beam_search

TOLERANCE_BY_DTYPE = {torch.float32: 1e-5, torch.float16: 4e-3}
if DEVICE == "cuda":  # the interpreter's bf16 matmuls are incorrect
    TOLERANCE_BY_DTYPE[torch.bfloat16] = 3e-2
DTYPES = st.sampled_from(list(TOLERANCE_BY_DTYPE))
TILE_BOUNDARY_SIZES = st.sampled_from([1, 2, 31, 32, 33, 63, 64, 65, 127, 128, 129])
# Per thread block, by compute capability, from the table in NVIDIA's CUDA programming guide.
MAX_SHARED_MEMORY_KB = {80: 163, 89: 99, 90: 227}
MAX_PLUGIN_SHARED_MEMORY_KB = 48


@pytest.fixture(autouse=True, scope="module")
def allow_interpreted_kernels():
    """PyTorch 2.11's `wrap_triton` rejects an interpreted kernel. Outside a trace, it need not wrap anything."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if DEVICE == "cpu":
            monkeypatch.setattr(torch.library, "wrap_triton", lambda kernel: kernel)
        yield


def run_on_device(operator, tensors, *arguments):
    """Call `operator` with `tensors` copied to `DEVICE`, and return its output on the CPU."""
    device_tensors = [tensor.to(DEVICE) for tensor in tensors]
    return operator(*device_tensors, *arguments).cpu()


@settings(max_examples=40)
@given(
    shape=draw_attention_shape(TILE_BOUNDARY_SIZES | st.integers(1, 260), TILE_BOUNDARY_SIZES),
    window=TILE_BOUNDARY_SIZES,
    tail=st.just(0) | TILE_BOUNDARY_SIZES,
    dtype=DTYPES,
)
@example(shape=AttentionShape(260, 250, 1, [260, 140, 0]), window=129, tail=33, dtype=torch.float32)
@example(shape=AttentionShape(300, 300, 65, [300, 299]), window=200, tail=64, dtype=torch.float16)
@example(shape=AttentionShape(200, 0, 65, [209, 3]), window=8, tail=0, dtype=torch.float32)
def test_attention_kernel_matches_the_reference(shape, window, tail, dtype):
    head_dim = 16 if window % 2 else 6  # the kernel pads 6 to its minimum block size
    inputs = make_attention_inputs(shape, head_dim=head_dim, dtype=dtype)
    actual = run_on_device(attention_kernel.compute_tiled_attention, inputs, window, tail)
    assert_matches_reference_attention(actual, inputs, window, tail, TOLERANCE_BY_DTYPE[dtype])


@requires_no_gpu
def test_attention_kernel_skips_empty_tiles_masks_only_partial_tiles_and_scales_linearly(monkeypatch):
    tile_size = 64
    candidate_count = 64
    window = 256
    tail = 128
    mask_flags = []  # APPLY_MASK of each visited tile

    def record_tile(state, *_, APPLY_MASK):
        mask_flags.append(APPLY_MASK)
        return state

    def check_and_count_visited_tiles(prefix_size, prefix_length):
        mask_flags.clear()
        shape = AttentionShape(prefix_size, prefix_size, candidate_count, [prefix_length])
        inputs = make_attention_inputs(shape, head_count=1, head_dim=16, dtype=torch.float16)
        attention_kernel.compute_tiled_attention(*inputs, window, tail)

        query_positions = torch.arange(-prefix_size, candidate_count)[:, None]
        key_positions = torch.arange(-prefix_size, 0)
        attention_mask = attention.compute_attention_mask(
            query_positions, key_positions, torch.tensor(prefix_length), window, tail
        )
        attention_mask &= key_positions >= -prefix_length
        pairs_per_tile = attention_mask.view(-1, tile_size, prefix_size // tile_size, tile_size).sum((1, 3))
        assert len(mask_flags) == (pairs_per_tile > 0).sum()
        assert mask_flags.count(False) == (pairs_per_tile == tile_size**2).sum()
        return len(mask_flags)

    monkeypatch.setattr(attention_kernel, "_attend_key_tile", record_tile)
    tile_counts = {size: check_and_count_visited_tiles(size, size) for size in (1024, 2048, 4096)}
    assert tile_counts[4096] - tile_counts[2048] == 2 * (tile_counts[2048] - tile_counts[1024])
    dense_tile_count = 65 * 64
    assert tile_counts[4096] < dense_tile_count / 8

    # Padding adds no tiles.
    assert check_and_count_visited_tiles(4096, 1024) == tile_counts[1024]
    assert check_and_count_visited_tiles(1024, 700) < tile_counts[1024]


@pytest.mark.parametrize("dtype", TOLERANCE_BY_DTYPE)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_attention_kernel_matches_the_reference_with_plugin_tiles(dtype, head_dim):
    window = 70
    tail = 4
    *float_inputs, prefix_lengths = make_attention_inputs(AttentionShape(140, 100, 5, [140, 33]), 1, head_dim, dtype)
    inputs = [*float_inputs, prefix_lengths.int()]
    launch = attention_kernel.plan_attention(
        inputs, is_plugin=True, window=window, tail=tail, head_count=1, head_dim=head_dim
    )
    actual = launch.run([tensor.to(DEVICE) for tensor in inputs]).cpu()
    assert_matches_reference_attention(actual, inputs, window, tail, TOLERANCE_BY_DTYPE[dtype])


def run_experts_with_plugin_tiles(*inputs):
    def launch_grouped_matmul(matmul_inputs, **attributes):
        return experts_kernel.plan_grouped_matmul(matmul_inputs, is_plugin=True, **attributes).run(matmul_inputs)

    return experts.run_experts_grouped(*inputs, launch_grouped_matmul)


@pytest.mark.parametrize("implementation", [experts_kernel.run_experts_triton, run_experts_with_plugin_tiles])
@settings(max_examples=15)
@given(case=ROUTING_CASES, widths=st.sampled_from([(8, 5), (130, 70)]), dtype=DTYPES)
@example(case=RoutingCase(65, 3, 2, is_skewed=False), widths=(130, 70), dtype=torch.float16)
@example(case=RoutingCase(65, 3, 2, is_skewed=False), widths=(130, 70), dtype=torch.float32)
def test_experts_kernel_matches_the_reference(implementation, case, widths, dtype):
    x, expert_indices, routing_weights, up_weight, down_weight = make_expert_inputs(case, *widths)
    inputs = (x.to(dtype), expert_indices, routing_weights, up_weight.to(dtype), down_weight.to(dtype))
    actual = run_on_device(implementation, inputs)
    tolerance = 2 * TOLERANCE_BY_DTYPE[dtype]
    torch.testing.assert_close(actual, run_reference_experts(*inputs), atol=tolerance, rtol=tolerance)


@settings(max_examples=30)
@given(
    k=st.sampled_from([1, 4, 50, 256]),
    extra_column_count=st.sampled_from([0, 1, 28, 700, 12_750]),
    seed=st.integers(0, 99),
)
def test_top_k_matches_a_stable_sort_with_ties_masked_scores_and_nan(k, extra_column_count, seed):
    torch.manual_seed(seed)
    x = torch.randn(6, k + extra_column_count)
    x[1] = x[1].round() + 0.5  # ties
    x[2, 3:] = -1e9  # masked beams
    x[3, k // 2 :] = -torch.inf
    x[4, -1] = -torch.nan
    x[5] = -x[5].abs()

    values, indices = top_k_kernel.lower_top_k(x.to(DEVICE), k)
    sorted_values, sorted_indices = x.sort(descending=True, stable=True)
    torch.testing.assert_close(values.cpu(), sorted_values[:, :k], atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(indices.cpu(), sorted_indices[:, :k], atol=0, rtol=0)


def test_top_k_is_not_lowered_for_long_rows_or_an_explicit_dim():
    assert top_k_kernel.lower_top_k(torch.zeros(1, 16_385), 50) is NotImplemented
    assert top_k_kernel.lower_top_k(torch.zeros(9, 9), 2, 0) is NotImplemented


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("codebooks", "item_count", "beam_width", "fused_level_count"),
    [
        ((64, 64, 64, 5), 3000, 50, 4),
        ((5, 3, 4), 9, 8, 2),  # fewer first codes than beams, and masked beams at every level
        ((700, 600, 2), 40, 3, 3),  # a sparse second level
        ((40, 600, 7), 500, 30, 2),  # the second level has too many candidates for the kernel
    ],
)
def test_fused_beam_search_matches_the_standard_operators(
    codebooks, item_count, beam_width, fused_level_count, normalize
):
    rng = np.random.default_rng(item_count)
    catalog = Catalog.from_codes(
        list(map(str, range(item_count))), rng.integers(codebooks, size=(item_count, len(codebooks)))
    )
    catalog = dataclasses.replace(catalog, live=rng.random(item_count) > 0.3)
    assets = SimpleNamespace(catalog=catalog, config=SimpleNamespace(vocabulary=SimpleNamespace(codebooks=codebooks)))
    compiler = FilterCompiler(
        assets, Trie.from_catalog(catalog, codebooks), lambda table: torch.from_numpy(table).to(DEVICE)
    )
    space = compiler.full_space
    item_ids = rng.integers(item_count, size=item_count)
    filters = [RequestFilter(), RequestFilter(excluded=[item_ids]), RequestFilter(allowed=item_ids)]
    batch_size = len(filters)
    filter_tables = compiler.build_tables(batch_size, compiler.find_listed_items(filters, space), space)
    search_arguments = (
        codebooks,
        space.device_tables,
        batch_size,
        beam_width,
        list(map(compiler.to_device, filter_tables)),
    )
    logit_tables = [torch.from_numpy(rng.normal(size=(997, size))).float().to(DEVICE) for size in codebooks]
    parents_by_level = []

    def score_candidates(prefix_codes, parents, candidates):
        """Return logits that depend on the request and on each code of the prefix."""
        parents_by_level.append(parents)
        rows = torch.arange(batch_size, device=DEVICE)[:, None]
        for codes in prefix_codes:
            rows = (rows * 31 + codes) % 997
        logits = candidates.select_values(logit_tables[len(prefix_codes)][rows])
        return candidates.normalize_logits(logits) if normalize else logits

    fused_calls = []

    def run_kernels(*arguments):
        fused_calls.append(arguments)
        return beam_kernels.advance_beams_triton(*arguments)

    expected_leaves, *expected_scores = run_beam_search(score_candidates, *search_arguments)
    with declare_lowerings({beams.OPERATOR: run_kernels}):
        leaves, *scores = run_beam_search(score_candidates, *search_arguments)

    assert len(fused_calls) == fused_level_count
    torch.testing.assert_close(scores, expected_scores, atol=1e-5, rtol=1e-6)
    is_live = expected_scores[0] > MASKED_SCORE / 2
    assert is_live.any()
    assert leaves[is_live].tolist() == expected_leaves[is_live].tolist()
    is_parent_live = expected_scores[-1] > MASKED_SCORE / 2
    expected_parents, parents = parents_by_level[len(codebooks) - 1 :: len(codebooks)]
    assert parents[is_parent_live].tolist() == expected_parents[is_parent_live].tolist()


def test_kernels_compile_within_the_shared_memory_of_each_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.triton.compile_kernels"]
    resource_usages = json.loads(subprocess.check_output(command, env=environment, cwd=ROOT))

    ranker_variant_count = 3 * 3  # three kernels in three dtypes
    search_kernel_count = 3
    plugin_usages = [usage for usage in resource_usages if usage.get("is_plugin")]
    assert sorted(usage["sm"] for usage in plugin_usages) == sorted([80, 89, 90, 100] * ranker_variant_count)
    assert len(resource_usages) - len(plugin_usages) == (ranker_variant_count + search_kernel_count) * 3
    for usage in resource_usages:
        max_kb = MAX_PLUGIN_SHARED_MEMORY_KB if usage.get("is_plugin") else MAX_SHARED_MEMORY_KB[usage["sm"]]
        assert usage["shared"] <= max_kb * 1024, usage
        assert usage.get("parameter_bits") == usage.get("expected_parameter_bits"), usage
        assert usage["tensor_cores"] == (usage["dtype"] != "fp32"), usage
        assert not usage["tf32"], usage
