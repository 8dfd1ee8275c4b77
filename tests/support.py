"""Test helpers: tiny models, modified artifacts, and the command line as a function."""

import contextlib
import io
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.mutations import list_mutations
from genrec_deploy.artifacts.manifest import read_manifest, write_manifest
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.cli import main
from genrec_deploy.ranking.training.tasks import RankingTask
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.checkpoint import write_model
from genrec_deploy.retrieval.config import RetrievalConfig, SidMlpConfig, T5Config
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.vocabulary import Vocabulary
from genrec_deploy.retrieval.modeling.sid_mlp import build_student
from genrec_deploy.retrieval.modeling.tiger import Tiger
from genrec_deploy.training.sharded_table import ShardedTable
from genrec_deploy.verify import baseline

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
requires_shared_data = pytest.mark.skipif(not (SHARED / "reference").is_dir(), reason="the reference models are absent")
requires_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about a machine with no GPU")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QUICK_VERIFY_OPTIONS = ("--batch", 2, "--seconds", 0.05)  # for verify
RANKER_LIMITS = ("--max-candidates", 16)
POOLED_BUNDLE_OPTIONS = (*RANKER_LIMITS, "--table-precision", "int8")
SORT_FEATURES_DISABLED = {
    "special_tokens": False,
    "window": 0,
    "keep": 0,
    "qk_norm": False,
    "gate": False,
    "experts": 0,
}

TINY_T5_CONFIG = T5Config(width=24, heads=3, head_width=10, hidden=40, encoder_layers=2, decoder_layers=2)
TINY_STUDENT_CONFIG = SidMlpConfig(heads=2, inner=12, hidden=20, head_hidden=28)


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)


def run_cli(*arguments, code=0):
    """Run a command in this process, and assert that it exits with `code`. None accepts any exit code."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    result = CliResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())
    assert code in (None, result.exit_code), result.stdout + result.stderr
    return result


def run_cli_expecting_error(*arguments, code=2):
    """Run a command that must fail with `code`, and return its one error line."""
    (message,) = [line for line in run_cli(*arguments, code=code).stderr.splitlines() if line.startswith("error: ")]
    return message


def patch_baseline_slowdown(monkeypatch, factor):
    """Make a bundle's measured time `factor` times its baseline's, because no test may depend on a timing."""
    rounds = {"bundle": [np.full(3, 0.001 * factor)] * 5, "baseline": [np.full(3, 0.001)] * 5}
    monkeypatch.setattr(baseline, "time_interleaved", lambda *_: rounds)


def perturb_parameters(module):
    """Add noise to norms and biases. Their initial ones and zeros would hide a rewrite that omits them."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 or "table" in name or "relative_attention_bias" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return module.eval()


def build_random_model(kind, codes, codebooks, history=5, seed=0):
    """Return a tiny "teacher" or "student" with random weights, and its assets for a catalog of `codes`."""
    torch.manual_seed(seed)
    module = Tiger(RetrievalConfig(vocabulary=Vocabulary.from_codebooks(tuple(codebooks), history), t5=TINY_T5_CONFIG))
    if kind == "student":
        module = build_student(module, TINY_STUDENT_CONFIG)
    catalog = Catalog.from_codes([str(row) for row in range(len(codes))], np.array(codes))
    return perturb_parameters(module), RetrievalAssets(module.config, catalog)


def list_table_tensors(eager, tokens):
    """Return the inputs of a `SearchModule` that follow the encoder's, for a search with no filter."""
    trie_tables, filter_tables = eager.get_unfiltered_tables(len(tokens.lengths))
    return [*trie_tables, *map(torch.from_numpy, filter_tables)]


def compute_beam_scores(eager, tokens):
    """Return the scores (batch, beams) of a search with no filter."""
    return eager.search(tokens, *eager.get_unfiltered_tables(len(tokens.lengths)))[1]


def save_model(path, module, assets):
    """Write a retrieval checkpoint, and return its path."""
    write_model(module, assets, {}, ArtifactWriter(path))
    return path


def copy_and_modify_artifact(artifact, destination, modify):
    """Copy an artifact, apply `modify(directory, manifest)`, and rehash it, so that only `verify` can find the fault.

    `modify` may return a new manifest.
    """
    shutil.copytree(artifact, destination)
    manifest = read_manifest(destination)
    write_manifest(destination, modify(destination, manifest) or manifest)
    return destination


def make_weight_scaler(name, factor):
    """Return a `modify` function that multiplies a checkpoint's tensor `name` by `factor`."""

    def scale_weight(directory, _manifest):
        weights = load_file(directory / "weights.safetensors")
        save_file(weights | {name: weights[name] * factor}, directory / "weights.safetensors")

    return scale_weight


def sample_mutations(checkpoint, precision):
    """Return one seeded mutation of each kind."""
    mutations = list_mutations(checkpoint, precision)
    random.Random(precision).shuffle(mutations)
    return list({mutation.kind: mutation for mutation in mutations}.values())


def assert_same_responses(actual_responses, expected_responses, tolerance=1e-4):
    """Assert the same items and scores. On a near-tie, two items may swap, or the last one may be replaced."""
    assert len(actual_responses) == len(expected_responses)
    for actual, expected in zip(actual_responses, expected_responses, strict=True):
        assert actual["scores"] == pytest.approx(expected["scores"], abs=tolerance)
        assert len(set(actual["items"])) == len(actual["items"])
        expected_scores = dict(zip(expected["items"], expected["scores"], strict=True))
        for item, score in zip(actual["items"], actual["scores"], strict=True):
            assert score == pytest.approx(expected_scores.get(item, expected["scores"][-1]), abs=tolerance)
        assert actual["unknown"] == expected.get("unknown", [])


def build_ranking_task(module, samples, frozen=True):
    """Return the training task of a loaded ranker's `module`, with a copy of its item table and no ID dropout."""
    table = ShardedTable(*module.items.shape, "cpu")
    table.fill_rows(lambda rows: module.items[rows.start : rows.stop])
    table.frozen_row_count = table.row_count if frozen else 0
    return RankingTask(module, table, samples, torch.ones(len(module.config.inputs.labels)), "cpu")


def get_score_matrix(response):
    """Return a ranking response's probabilities, with shape (labels, candidates)."""
    return np.array(list(response["scores"].values()))
