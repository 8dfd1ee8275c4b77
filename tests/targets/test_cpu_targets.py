"""The ONNX Runtime and AOTInductor targets on a CPU: edge-case models, reduced precision and export errors."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch.nn.functional as F

import genrec_deploy
from genrec_deploy.artifacts.manifest import open_bundle, open_checkpoint
from genrec_deploy.ops.precision import MixedPrecisionLinear
from genrec_deploy.retrieval.catalog.tables import CATALOG_DIRECTORY, Catalog
from genrec_deploy.retrieval.catalog.trie import TRIE_DIRECTORY
from genrec_deploy.retrieval.checkpoint import read_model
from genrec_deploy.retrieval.config import RetrievalLimits
from genrec_deploy.retrieval.inference.eager import EagerRetriever
from genrec_deploy.runtime.loader import load_bundle_unchecked
from tests import support
from tests.support import (
    QUICK_VERIFY_OPTIONS,
    assert_same_responses,
    build_random_model,
    copy_and_modify_artifact,
    requires_no_gpu,
    run_cli,
    run_cli_expecting_error,
    save_model,
)


@pytest.fixture
def save_random_model(tmp_path_factory, monkeypatch):
    """A function that writes a random "teacher" or "student". It has one encoder layer, so that it exports quickly."""
    monkeypatch.setattr(support, "TINY_T5_CONFIG", support.TINY_T5_CONFIG.model_copy(update={"encoder_layers": 1}))

    def save_checkpoint(kind, codebooks, item_count):
        codes = np.random.default_rng(0).integers(codebooks, size=(item_count, len(codebooks)))
        module, assets = build_random_model(kind, codes, codebooks, history=3)
        return save_model(tmp_path_factory.mktemp("random-model") / "checkpoint", module, assets)

    return save_checkpoint


@pytest.mark.parametrize("target", ["onnx", "aoti"])
@pytest.mark.parametrize("item_count", [1, 3, 20_000])
def test_compiled_search_accepts_a_trie_of_any_size(student, export_bundle, tmp_path, target, item_count):
    module, assets = read_model(open_checkpoint(student))
    codes = np.random.default_rng(0).integers(assets.config.vocabulary.codebooks, size=(item_count, 4))
    catalog = Catalog.from_codes([str(row) for row in range(item_count)], codes)
    assets = dataclasses.replace(assets, catalog=catalog)
    eager = EagerRetriever(module, assets, RetrievalLimits())

    def replace_tables(directory, _manifest):
        shutil.rmtree(directory / CATALOG_DIRECTORY)
        shutil.rmtree(directory / TRIE_DIRECTORY)
        assets.save(directory)
        eager.trie.save(directory)

    bundle = copy_and_modify_artifact(export_bundle(student, target), tmp_path / "bundle", replace_tables)
    model = load_bundle_unchecked(open_bundle(bundle), threads=None)
    requests = [{"history": ["0"] * history_length} for history_length in range(3)]
    for batch in (requests, requests[:1]):
        assert_same_responses(model.predict(batch, 50), eager.predict(batch, 50))


@pytest.mark.parametrize(
    ("target", "kind", "codebooks", "item_count", "beam"),
    [
        pytest.param("onnx", "student", (1,), 1, 50, id="onnx-one-code"),
        pytest.param("aoti", "student", (3, 1, 4, 1, 2, 5), 1, 12, id="aoti-six-levels-one-item"),
        pytest.param("onnx", "student", (600, 500, 3), 300, 1, id="onnx-large-codebooks-one-beam"),
        pytest.param("onnx", "teacher", (7,), 30, 10, id="onnx-tiger-one-level"),
    ],
)
def test_model_with_edge_case_sizes_exports_and_verifies(
    save_random_model, export_bundle, target, kind, codebooks, item_count, beam
):
    checkpoint = save_random_model(kind, codebooks, item_count)
    bundle = export_bundle(checkpoint, target, "--beam", beam)
    report = run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()
    assert report["passed"]


@pytest.mark.parametrize(("target", "precision"), [("onnx", "fp16"), ("onnx", "int8"), ("aoti", "bf16")])
def test_reduced_precision_verifies_and_differs_from_fp32(student, export_bundle, target, precision):
    bundle = export_bundle(student, target, "--precision", precision)
    report = run_cli("verify", bundle, *QUICK_VERIFY_OPTIONS, "--json").json()
    assert report["passed"]
    assert report["bundles"][0]["parity"]["worst_error"] > 1e-4


@pytest.mark.parametrize(
    ("platform_overrides", "expected_message"),
    [
        ({"cpu_features": ("avx9000",)}, "built for avx9000, which this CPU lacks"),
        ({"libraries": {"torch": "1.0"}}, "built for PyTorch 1.0"),
        ({"system": "Plan9 mips"}, "built for Plan9 mips"),
    ],
)
def test_native_code_for_another_platform_is_not_loaded(
    student, export_bundle, tmp_path, platform_overrides, expected_message
):
    def change_platform(directory, manifest):
        (directory / "search.pt2").write_bytes(b"loading this would raise another error")
        built_for = manifest.built_for.model_copy(update=platform_overrides)
        return manifest.model_copy(update={"built_for": built_for})

    bundle = copy_and_modify_artifact(export_bundle(student, "aoti"), tmp_path / "bundle", change_platform)
    assert expected_message in run_cli_expecting_error("verify", bundle, code=3)
    with pytest.raises(genrec_deploy.MachineError, match=expected_message):
        genrec_deploy.load(bundle)


def test_aoti_export_requires_a_compiler(student, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    message = run_cli_expecting_error("export", student, "--target", "aoti", "-o", tmp_path / "bundle", code=3)
    assert "needs a C++ compiler" in message


@requires_no_gpu
def test_aoti_cuda_export_does_not_fall_back_to_the_cpu(student, tmp_path):
    options = ("--target", "aoti", "--device", "cuda")
    assert "needs a GPU" in run_cli_expecting_error("export", student, *options, "-o", tmp_path / "bundle", code=3)


@requires_no_gpu
def test_onnx_cuda_bundle_does_not_fall_back_to_the_cpu(sid_mlp_pp_checkpoint, export_bundle):
    bundle = export_bundle(sid_mlp_pp_checkpoint, "onnx", "--device", "cuda")
    assert "cannot run" in run_cli_expecting_error("verify", bundle, code=3)


def test_export_writes_nothing_if_the_smoke_test_fails(save_random_model, tmp_path, monkeypatch):
    checkpoint = save_random_model("student", codebooks=(7,), item_count=30)
    monkeypatch.setattr(MixedPrecisionLinear, "forward", lambda self, x: 1.01 * F.linear(x, self.weight, self.bias))
    message = run_cli_expecting_error("export", checkpoint, "--target", "onnx", "-o", tmp_path / "bundle", code=4)
    assert "outputs do not match eager PyTorch" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (("--target", "onxx"), 'Did you mean "onnx"'),
        (("--target", "onnx", "--precision", "bf16"), "onnx does not support bf16 on cpu"),
        (("--target", "tensorrt", "--device", "cpu"), "tensorrt does not support fp32 on cpu"),
        (("--target", "aoti", "--defer-build"), "no separate build"),
        (("--target", "onnx", "--beam", 0), "beam: Input should be greater than or equal to 1"),
        (("--target", "onnx", "--beam", 5000), "less than or equal to 1024"),
    ],
)
def test_invalid_export_options_are_rejected(student, tmp_path, options, expected_message):
    assert expected_message in run_cli_expecting_error("export", student, "-o", tmp_path / "bundle", *options)


@pytest.mark.parametrize("target", ["onnx", "aoti"])
def test_ranker_bundle_stores_an_expert_matrix_once(ranker, export_bundle, target):
    bundle = export_bundle(ranker, target, *support.RANKER_LIMITS)
    matrix = genrec_deploy.load(ranker).module.network.blocks[0].experts.down[0].detach().numpy().tobytes()
    assert sum(path.read_bytes().count(matrix) for path in bundle.rglob("*") if path.is_file()) == 1
