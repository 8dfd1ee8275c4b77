"""A minimal third model family, defined here and added by one registry entry, works with the generic commands."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import genrec_deploy
from genrec_deploy import api
from genrec_deploy.artifacts.manifest import CheckpointManifest
from genrec_deploy.artifacts.weights import load_weights, write_checkpoint
from genrec_deploy.core.family import Family, Importer
from genrec_deploy.core.gates import check_threshold
from genrec_deploy.core.graph import Axis, Graph, InputSpec, Signature
from genrec_deploy.core.parity_plan import ParityCase, ParityPlan
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.core.text_blocks import TextTable
from genrec_deploy.runtime import registry
from genrec_deploy.training.job import TrainingJob
from tests.support import QUICK_VERIFY_OPTIONS, run_cli

WIDTH = 3
TRUE_WEIGHT = [1.0, -2.0, 0.5]
TOLERANCE = Tolerance(worst=1e-5, p99=1e-5)


class LinearModule(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def forward(self, *inputs):
        return ((inputs[0] * self.weight).sum(1),)


@dataclass
class LinearPredictor:
    compute_scores: object
    module: LinearModule | None = None

    def predict(self, requests):
        features = np.array([request["x"] for request in requests], np.float32)
        return [{"y": score} for score in self.compute_scores(features).tolist()]


@dataclass
class LinearEvalSet:
    requests: list
    targets: np.ndarray


def save_linear_checkpoint(weight, origin, output):
    manifest = CheckpointManifest(family="linear", model="linear", config={"sizes": {"width": WIDTH}}, origin=origin)
    write_checkpoint(output, manifest, {"weight": weight}, lambda directory: None)


def import_linear_weights(file, output, *, features):
    save_linear_checkpoint(torch.tensor(json.loads(file.read_text())), {}, output)


class LeastSquaresJob(TrainingJob):
    def __init__(self, preset_name, source):
        self.preset_name = preset_name
        self.source = source

    def prepare_inputs(self, run, init_checkpoint):
        self.rows = np.load(self.source.path)

    def list_resume_key_parts(self):
        return (self.rows,)

    def train_model(self, run, workspace):
        self.weight = np.linalg.lstsq(self.rows[:, :-1], self.rows[:, -1])[0]
        return {}

    def evaluate_model(self, run):
        return {"validation": None}

    def save_checkpoint(self, origin, output):
        save_linear_checkpoint(torch.tensor(self.weight, dtype=torch.float32), origin, output)


class LinearFamily:
    """Implements the members of all six protocols that these commands use."""

    tolerances = {"fp32": TOLERANCE}
    default_batch_sizes = (2,)
    importers = (Importer("a linear model", import_linear_weights, selector="features"),)

    def resolve_limits(self, overrides):
        return {"max_batch": 1024} | dict(overrides)

    def load_eager_model(self, checkpoint, limits, device, precision, threads, bundle=None):
        module = LinearModule(load_weights(checkpoint)["weight"])
        return LinearPredictor(lambda features: module(torch.from_numpy(features))[0].numpy(), module)

    def load_compiled_model(self, bundle, runners):
        return LinearPredictor(lambda features: runners["score"].run([features])[0])

    def get_predict_options(self, model):
        return {}

    def check_golden_outputs(self, model, golden_outputs, tolerance):
        return self.compare_responses(model.predict(golden_outputs["requests"]), golden_outputs["responses"])

    def build_warmup_request(self, golden_outputs):
        return golden_outputs["requests"][0]

    def describe_artifact(self, artifact):
        return {"config": artifact.manifest.config}

    def tabulate_description(self, description):
        return ["a linear model"]

    def build_graphs(self, eager, precision, data_dependent):
        signature = Signature(
            inputs={"x": InputSpec(dtype="float32", shape=("batch", WIDTH))},
            outputs=("y",),
            axes={"batch": Axis(least=1, typical=2, most=1024)},
        )
        return {"score": Graph(eager.module, signature, precision)}

    def save_tables(self, eager, bundle_directory):
        pass

    save_embeddings = save_tables

    def build_golden_outputs(self, eager):
        requests = self.generate_requests(eager, 4)
        return {"requests": requests, "responses": eager.predict(requests)}

    def get_config(self, model):
        return {}

    def generate_requests(self, model, count):
        return [{"x": row} for row in np.random.default_rng(0).normal(size=(count, WIDTH)).tolist()]

    def generate_shared_requests(self, model, other_model, count):
        return self.generate_requests(model, count)

    def plan_parity(self, model, eager):
        return ParityPlan([ParityCase("random features", self.generate_requests(model, 16))])

    def compare_responses(self, actual, expected):
        pairs = enumerate(zip(actual, expected, strict=True))
        return ParityResult(errors=[(row, abs(first["y"] - second["y"])) for row, (first, second) in pairs])

    def compare_case(self, model, eager, case, tolerance):
        return self.compare_responses(model.predict(case.requests), eager.predict(case.requests))

    def get_intermediate_outputs(self, model, eager, case, row):
        return {}

    def diff_tables(self, model, eager):
        return []

    def list_data_files(self, source):
        return [source.path]

    def load_eval_set(self, source, model, split="test", max_requests=None):
        rows = np.load(source.path)
        return LinearEvalSet([{"x": row} for row in rows[:, :-1].tolist()], rows[:, -1])

    def evaluate_model(self, model, eval_set, exclude_seen=False):
        predictions = np.array([response["y"] for response in model.predict(eval_set.requests)])
        return {"mse": float(np.square(predictions - eval_set.targets).mean())}

    def check_quality(self, model, eager, eval_set, exclude_seen):
        metrics = self.evaluate_model(model, eval_set)
        return metrics, [check_threshold("MSE", metrics["mse"], "<=", 0.01, "the MSE is too high")]

    def tabulate_evaluation(self, metrics):
        return [TextTable(["mean squared error"], [[f"{metrics['mse']:.3f}"]])]

    tabulate_comparison = tabulate_evaluation

    def list_presets(self):
        return {}

    def create_job(self, preset, source, catalog, max_history):
        return LeastSquaresJob(preset, source)


@pytest.fixture
def linear_data(monkeypatch, tmp_path):
    """Register the family, and return a file of feature rows whose last column is the target."""
    monkeypatch.setitem(registry.FAMILIES, "linear", Family("linear", *[LinearFamily()] * 6))
    monkeypatch.chdir(tmp_path)
    features = np.random.default_rng(1).normal(size=(50, WIDTH))
    np.save("rows.npy", np.column_stack([features, features @ TRUE_WEIGHT]))
    return "rows.npy"


def test_registered_family_trains_imports_exports_packages_and_verifies(linear_data, tmp_path, private_temp_directory):
    (tmp_path / "preset.toml").write_text('family = "linear"')
    run_cli("train", "preset.toml", "--data", linear_data, "-o", "trained")
    run_cli("export", "trained", "--target", "onnx", "-o", "bundle")
    assert genrec_deploy.load("bundle").predict([{"x": [1, 1, 2]}]) == [{"y": pytest.approx(0, abs=1e-5)}]
    assert "mean squared error\n0.000" in run_cli("evaluate", "bundle", "--data", linear_data).stdout
    assert "sizes: width 3" in run_cli("inspect", "bundle").stdout

    run_cli("package", "bundle", "-o", "repository")
    warmup_payload = (tmp_path / "repository/bundle/warmup/request").read_bytes()[4:]  # after the length prefix
    assert json.loads(warmup_payload) == json.loads((tmp_path / "bundle/answers.json").read_text())["requests"][0]

    output = run_cli("verify", "bundle", "--data", linear_data, "--report", "report", *QUICK_VERIFY_OPTIONS).stdout
    assert output.startswith("PASS")
    assert "mean squared error" in (tmp_path / "report/report.html").read_text()

    (tmp_path / "weights.json").write_text("[1.0, -2.0, 0.6]")
    api.import_checkpoint("weights.json", features="weights.json", output="imported")
    with pytest.raises(genrec_deploy.GateError, match="failed parity"):
        api.verify_bundles(["bundle"], checkpoint="imported")


def test_unregistered_family_is_rejected(tmp_path):
    (tmp_path / "preset.toml").write_text('family = "linear"')
    with pytest.raises(genrec_deploy.InputError, match="no model family 'linear'; it has retrieval, ranking, module"):
        api.train_model(tmp_path / "preset.toml", data="unused", output=tmp_path / "trained")
