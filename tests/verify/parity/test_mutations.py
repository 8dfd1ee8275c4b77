"""A fast subset of the parity check's mutation suite. `make benchmark ARGS="mutations seeds"` runs all of it.

Each test names its model fixture as an argument or a parameter, so that it runs on the xdist worker that has already
exported that model.
"""

import dataclasses
import random
from functools import partial

import numpy as np
import onnx
import pytest
from safetensors.torch import load_file, save_file

from benchmarks.mutations import TARGET_BY_PRECISION, Mutation, ParityRunner, list_mutations, write_mutant
from genrec_deploy.artifacts.manifest import open_bundle, open_checkpoint
from genrec_deploy.artifacts.weights import WEIGHTS_FILENAME
from genrec_deploy.runtime.loader import build_model
from genrec_deploy.targets.bucketing import BucketedRunner
from genrec_deploy.targets.onnx.runners import IoBindingRunner
from genrec_deploy.targets.onnx.session import create_session
from genrec_deploy.verify.parity import rounding
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    RANKER_LIMITS,
    build_random_model,
    copy_and_modify_artifact,
    run_cli,
    sample_mutations,
    save_model,
)
from tests.verify.support import verify_bundle

pytestmark = pytest.mark.usefixtures("private_temp_directory")


@pytest.fixture
def export_in_precision(export_bundle):
    """A function that returns the path of an opened checkpoint's cached CPU bundle in a given precision."""

    def export_checkpoint(checkpoint, precision):
        # These options must equal those of the other tests, in the same order, to share their bundles.
        options = RANKER_LIMITS if checkpoint.manifest.family == "ranking" else ()
        if precision != "fp32":
            options += ("--precision", precision)
        return export_bundle(checkpoint.path, TARGET_BY_PRECISION[precision], *options)

    return export_checkpoint


@pytest.mark.parametrize(
    ("model_fixture", "precision"),
    [
        *(("student", precision) for precision in TARGET_BY_PRECISION),
        *(("ranker", precision) for precision in ("fp32", "fp16", "int8")),
        ("teacher", "int8"),
        ("sid_mlp_pp_checkpoint", "int8"),
        ("lm_student_checkpoint", "int8"),
    ],
)
def test_source_checkpoint_passes_and_each_kind_of_mutant_fails(request, export_in_precision, model_fixture, precision):
    checkpoint = open_checkpoint(request.getfixturevalue(model_fixture))
    runner = ParityRunner(open_bundle(export_in_precision(checkpoint, precision)))

    parity = runner.check_checkpoint(checkpoint)
    assert parity.passed, parity.failures
    assert len(parity.coverage) > 2
    assert all(coverage.covered == coverage.total > 0 for coverage in parity.coverage)

    mutations = sample_mutations(checkpoint, precision)
    outcomes = {mutation: runner.check_mutation(checkpoint, mutation) for mutation in mutations}
    assert [mutation for mutation, outcome in outcomes.items() if outcome == "missed"] == []
    assert "found" in outcomes.values()


@pytest.mark.parametrize(
    ("model_fixture", "weight_name", "expected_probe"),
    [
        ("student", "encoder.layers.1.attention.k.weight", "attention 2"),
        ("student", "heads.1.linears.1.weight", "beam 2"),
        ("ranker", "network.blocks.0.attention.gate.weight", "attention 1"),
        ("ranker", "network.blocks.1.experts.router.weight", "routing 2"),
        ("ranker", "network.head.0.weight", "scores"),
    ],
)
def test_int8_failure_names_the_sublayer_and_replays(
    request, export_in_precision, tmp_path, model_fixture, weight_name, expected_probe
):
    checkpoint = open_checkpoint(request.getfixturevalue(model_fixture))
    bundle = export_in_precision(checkpoint, "int8")
    mutation = next(mutation for mutation in list_mutations(checkpoint, "int8") if mutation.location == weight_name)
    mutant = write_mutant(checkpoint, mutation, tmp_path / "mutant")

    parity = verify_bundle(bundle, "--checkpoint", mutant.path, code=4)["parity"]

    assert parity["first_parts_at"] == expected_probe
    assert "rounding explains" in parity["failures"][0]
    run_cli("verify", bundle, "--checkpoint", mutant.path, "--replay", parity["kept_batch"], code=4)
    run_cli("verify", bundle, "--replay", parity["kept_batch"])


def test_wrong_int8_matrix_in_the_bundle_fails(ranker, export_in_precision, tmp_path):
    def negate_smallest_matrix(directory, _manifest):
        model = onnx.load(directory / "prefill-score.onnx")
        matrices = [tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
        matrix = min(matrices, key=lambda tensor: np.prod(tensor.dims))
        matrix.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(matrix), matrix.name))
        onnx.save(model, directory / "prefill-score.onnx")

    bundle = export_in_precision(open_checkpoint(ranker), "int8")
    corrupt_bundle = copy_and_modify_artifact(bundle, tmp_path / "bundle", negate_smallest_matrix)

    result = run_cli("verify", corrupt_bundle, "--checkpoint", ranker, *QUICK_VERIFY_OPTIONS, code=4)

    assert "rounding explains" in result.stderr


def test_wrong_score_in_the_last_row_of_a_batch_fails(ranker, export_in_precision, monkeypatch):
    """Probes record only the first request of a batch, so only the final scores show this fault."""
    checkpoint = open_checkpoint(ranker)
    runner = ParityRunner(open_bundle(export_in_precision(checkpoint, "fp16")))
    run_prefill = runner.runners["prefill"].run

    def run_and_shift_last_row(inputs, outputs=None):
        results = run_prefill(inputs, outputs)
        logits = results[0]
        if len(logits) > 1:
            logits[-1] += 0.2
        return results

    monkeypatch.setattr(runner.runners["prefill"], "run", run_and_shift_last_row)

    assert "scores: the worst error in a batch" in runner.check_checkpoint(checkpoint).failures[0]


def test_reimported_checkpoint_passes(ranker, export_in_precision, data_directory, tmp_path):
    checkpoint = open_checkpoint(ranker)
    bundle = export_in_precision(checkpoint, "int8")
    reimported_path = tmp_path / "reimported"
    import_options = ("--preset", data_directory / "ranker.toml", "--features", ranker)
    run_cli("import", ranker / WEIGHTS_FILENAME, *import_options, "-o", reimported_path)
    assert open_checkpoint(reimported_path).manifest.sha256 != checkpoint.manifest.sha256

    verify_bundle(bundle, "--checkpoint", reimported_path)


def load_io_binding_runners(bundle, _threads):
    """Return runners for the ONNX files of `bundle` that use I/O binding, as on a GPU, but run on the CPU."""
    runners = {}
    for name, signature in bundle.manifest.graphs.items():
        session = create_session(f"{bundle.path / name}.onnx", "cpu", threads=1)
        runners[name] = IoBindingRunner(signature, session, "cpu")
    return runners


def build_bucketed_model(bundle, runners):
    """Return a model that pads the inputs of `runners` to shape buckets, as on a GPU."""
    bucketed_runners = {name: BucketedRunner(bundle.manifest.graphs[name], runner) for name, runner in runners.items()}
    return build_model(bundle, bucketed_runners)


@pytest.mark.parametrize(
    ("model_fixture", "export_options"),
    [("student", ()), ("ranker", ("--no-plugins", *RANKER_LIMITS))],
    ids=["student", "ranker"],
)
def test_tensorrt_graph_is_checked_through_padding_and_io_binding(
    request, export_bundle, monkeypatch, model_fixture, export_options
):
    """The graph that TensorRT builds has static shapes and unfused attention. ONNX Runtime runs it on the CPU here."""
    checkpoint = open_checkpoint(request.getfixturevalue(model_fixture))
    bundle_path = export_bundle(checkpoint.path, "tensorrt", "--defer-build", "--precision", "fp16", *export_options)
    bundle = open_bundle(bundle_path)
    cpu_manifest = bundle.manifest.model_copy(update={"device": "cpu"})
    monkeypatch.setattr("benchmarks.mutations.load_runners", load_io_binding_runners)
    monkeypatch.setattr(rounding, "build_model", build_bucketed_model)
    runner = ParityRunner(dataclasses.replace(bundle, manifest=cpu_manifest))

    assert runner.check_checkpoint(checkpoint).failures == []

    mutation = next(mutation for mutation in list_mutations(checkpoint, "fp16") if "attention.v" in mutation.location)
    assert runner.check_mutation(checkpoint, mutation) == "found"


def test_unreachable_expert_is_reported(init_ranker, export_bundle, tmp_path):
    def disable_expert(directory, _manifest):
        weights = load_file(directory / WEIGHTS_FILENAME)
        weights["network.blocks.0.experts.router.bias"][2] = -9
        save_file(weights, directory / WEIGHTS_FILENAME)

    checkpoint = copy_and_modify_artifact(init_ranker(layers=1), tmp_path / "ranker", disable_expert)

    stdout = run_cli("verify", export_bundle(checkpoint, "onnx", *RANKER_LIMITS), *QUICK_VERIFY_OPTIONS).stdout

    assert "coverage: 3 of 4 experts" in stdout
    assert "no generated request reaches 1 of the 4 experts" in stdout


def zero_row(weight_name, row, weights, _config):
    weights[weight_name][row].zero_()


def test_zeroed_row_of_any_code_in_use_fails_in_fp32(export_bundle, tmp_path):
    """The codebooks are larger than the beam, so a search over the full catalog does not reach every code."""
    codebooks = (120, 120, 3)
    second_level_offset = 121  # the embedding row of the second level's first code
    codes = np.random.default_rng(0).integers(codebooks, size=(3000, 3))
    checkpoint_path = save_model(tmp_path / "student", *build_random_model("student", codes, codebooks, history=2))
    checkpoint = open_checkpoint(checkpoint_path)
    runner = ParityRunner(open_bundle(export_bundle(checkpoint_path, "onnx")))

    for seed in range(4):
        code = random.Random(seed).randrange(codebooks[1])
        rows_by_weight = {"embedding.weight": second_level_offset + code, "heads.1.linears.1.weight": code}
        for weight_name, row in rows_by_weight.items():
            mutation = Mutation("a row zeroed", weight_name, partial(zero_row, weight_name, row))
            assert runner.check_mutation(checkpoint, mutation) == "found"
