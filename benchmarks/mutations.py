"""Mutation testing of `verify`: seeded faults in a checkpoint, which the parity check must detect without `--data`."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from genrec_deploy.artifacts.manifest import Bundle, Checkpoint, copy_files, open_checkpoint, write_manifest
from genrec_deploy.artifacts.weights import WEIGHTS_FILENAME, load_weights
from genrec_deploy.core.devices import Precision
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.logging import suppress_logging
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.config import EVENT_FEATURE_KINDS, RankingConfig
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.runtime.loader import build_model, load_runners
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.parity.check import build_data_cases, check_parity
from genrec_deploy.verify.schema import ParityGate

# A target that supports each precision on a CPU.
TARGET_BY_PRECISION: dict[Precision, str] = {"fp32": "onnx", "fp16": "onnx", "bf16": "aoti", "int8": "onnx"}
SAMPLED_ROW_COUNT = 4  # of each embedding table
FP32_NOISE_STD = 0.01  # relative to each weight
REDUCED_PRECISION_NOISE_STD = 0.05
EQUIVALENCE_REQUEST_COUNT = 512  # to decide whether an undetected mutant changes any response

Weights = dict[str, Tensor]
Config = dict[str, Any]


@dataclass(frozen=True)
class Mutation:
    """One fault in a checkpoint's weights or configuration.

    Attributes:
        kind: The row of the `mutations` table that counts it.
        location: The tensor, row, feature or offset that distinguishes it from others of its kind.
        apply: Modifies the weights and the manifest's configuration in place.
    """

    kind: str
    location: str
    apply: Callable[[Weights, Config], None]


def list_mutations(checkpoint: Checkpoint, precision: Precision, seed: int = 0) -> list[Mutation]:
    """Return every mutation that applies to `checkpoint`. `precision` is the bundle's, and sets the noise level."""
    weights = load_weights(checkpoint)
    generator = torch.Generator().manual_seed(seed)
    if checkpoint.manifest.family == "ranking":
        mutations = list(_list_ranker_mutations(checkpoint.manifest.config, weights, generator))
    else:
        mutations = list(_list_retriever_mutations(checkpoint.manifest.config, weights, generator))

    noise_std = FP32_NOISE_STD if precision == "fp32" else REDUCED_PRECISION_NOISE_STD
    for name, tensor in weights.items():
        if tensor.ndim > 1:
            mutations.append(Mutation("noise on a matrix", name, partial(_add_noise, name, ..., noise_std, seed)))
    for name, tensor in weights.items():
        if tensor.ndim == 3:  # one matrix for each expert
            add_noise = partial(_add_noise, name, 0, noise_std, seed)
            mutations.append(Mutation("noise on one expert's matrix", name, add_noise))
    return mutations


def _list_retriever_mutations(config: Config, weights: Weights, generator: torch.Generator) -> Iterator[Mutation]:
    vocabulary = RetrievalConfig.model_validate(config).vocabulary
    # Sid-Mlp++ has an embedding row for each position, so its weights fit only one history length.
    if "encoder.positions.weight" not in weights:
        yield from _list_off_by_one_mutations("vocabulary", "history")
    # One of the first two codes of each level, some random rows, and the last row.
    rows = [offset + int(torch.randint(2, (), generator=generator)) for offset in vocabulary.offsets]
    rows += _sample_indices(vocabulary.size, SAMPLED_ROW_COUNT, generator)
    rows.append(vocabulary.size - 1)
    yield from _list_row_mutations("embedding.weight", rows)


def _list_ranker_mutations(config: Config, weights: Weights, generator: torch.Generator) -> Iterator[Mutation]:
    model_config = RankingConfig.model_validate(config)
    sort = model_config.sort
    if sort.experts:
        for layer in range(sort.layers):
            yield from _list_expert_mutations(f"network.blocks.{layer}.experts", sort.experts, generator)
    yield from _list_off_by_one_mutations("sort", "window")
    yield from _list_off_by_one_mutations("sort", "history")

    # An event's and a candidate's features follow the item embedding in the input of their projections.
    projection_names = ["network.event.0.weight", "network.candidate.0.weight"]
    for index, feature in enumerate(model_config.inputs.get_features(*EVENT_FEATURE_KINDS)):
        start = sort.item_width + index * sort.feature_width
        columns = (slice(None), slice(start, start + sort.feature_width))
        yield Mutation("a feature dropped", feature.name, partial(_zero_weights, projection_names, columns))
    for feature in model_config.inputs.get_features("profile"):
        feature_rows = slice(feature.offset, feature.end)
        yield Mutation("a feature dropped", feature.name, partial(_zero_weights, ["features"], feature_rows))

    for table_name in ("items", "features", "network.special"):
        rows = _sample_indices(len(weights[table_name]), SAMPLED_ROW_COUNT, generator)
        yield from _list_row_mutations(table_name, rows)


def _list_expert_mutations(prefix: str, expert_count: int, generator: torch.Generator) -> Iterator[Mutation]:
    for expert in range(expert_count):
        yield Mutation("an expert zeroed", f"{prefix}, {expert}", partial(_zero_weights, [f"{prefix}.down"], expert))
    pair = _sample_indices(expert_count, 2, generator)
    yield Mutation("two experts swapped", f"{prefix}, {pair}", partial(_swap_experts, prefix, pair))


def _list_off_by_one_mutations(section: str, key: str) -> Iterator[Mutation]:
    for offset in (-1, 1):
        yield Mutation(f"{key} off by one", f"{offset:+}", partial(_shift_setting, section, key, offset))


def _list_row_mutations(table_name: str, rows: list[int]) -> Iterator[Mutation]:
    for row in dict.fromkeys(rows):
        yield Mutation("an embedding row wrong", f"{table_name}, {row}", partial(_copy_previous_row, table_name, row))


def _sample_indices(size: int, count: int, generator: torch.Generator) -> list[int]:
    return torch.randperm(size, generator=generator)[:count].tolist()


def _add_noise(name: str, index: Any, noise_std: float, seed: int, weights: Weights, _: Config) -> None:
    matrix = weights[name][index]
    noise = torch.randn(matrix.shape, generator=torch.Generator().manual_seed(seed))
    matrix *= 1 + noise_std * noise


def _zero_weights(names: list[str], index: Any, weights: Weights, _: Config) -> None:
    for name in names:
        weights[name][index] = 0


def _swap_experts(prefix: str, pair: list[int], weights: Weights, _: Config) -> None:
    for name in (f"{prefix}.up", f"{prefix}.down"):
        weights[name][pair] = weights[name][pair[::-1]]


def _copy_previous_row(table_name: str, row: int, weights: Weights, _: Config) -> None:
    weights[table_name][row] = weights[table_name][row - 1]


def _shift_setting(section: str, key: str, offset: int, _: Weights, config: Config) -> None:
    config[section][key] += offset


def write_mutant(checkpoint: Checkpoint, mutation: Mutation, output_directory: Path) -> Checkpoint:
    """Write a valid checkpoint that differs from `checkpoint` by `mutation` alone."""
    weights = {name: tensor.clone() for name, tensor in load_weights(checkpoint).items()}
    config = copy.deepcopy(checkpoint.manifest.config)
    mutation.apply(weights, config)
    output_directory.mkdir(exist_ok=True)
    save_file(weights, output_directory / WEIGHTS_FILENAME)
    copy_files(checkpoint, output_directory)
    write_manifest(output_directory, checkpoint.manifest.model_copy(update={"config": config}))
    return open_checkpoint(output_directory)


def compute_max_error_ratio(parity: ParityGate) -> float:
    """Return the highest ratio of an error to its limit, over the scores and the probes. Above 1, parity fails."""
    score_ratio = parity.worst_error / parity.tolerance.worst
    probe_ratios = [probe.error / probe.limit for probe in parity.probes]
    return max([score_ratio, *probe_ratios])


class ParityRunner:
    """Runs `verify`'s parity check on one loaded bundle, against any number of checkpoints."""

    def __init__(self, bundle: Bundle, threads: int | None = None) -> None:
        self.bundle = bundle
        self.threads = threads
        self.family = get_family(bundle.manifest.family)
        self.runners = load_runners(bundle, threads)
        self.model = build_model(bundle, self.runners)

    def check_checkpoint(self, checkpoint: Checkpoint, source: DataSource | None = None) -> ParityGate:
        """Compare the bundle with `checkpoint`, on generated requests and on those of `source` if there is one."""
        eager = self._load_eager_model(checkpoint)
        with suppress_logging():
            data_requests = self.family.evaluation.load_eval_set(source, self.model).requests if source else []
            data_cases = build_data_cases(data_requests)
            plan = self.family.verification.plan_parity(self.model, eager)
            parity = check_parity(self.bundle, self.runners, self.model, eager, plan, data_cases)
        if parity.kept_batch:  # a failure saves its batch for `--replay`
            shutil.rmtree(parity.kept_batch)
        return parity

    def check_mutation(self, checkpoint: Checkpoint, mutation: Mutation) -> str:
        """Compare the bundle with a mutant of `checkpoint`.

        Returns:
            "found" if parity fails. Otherwise "no effect" if the mutant's fp32 responses are bitwise equal to the
            original's, and "missed" if they are not.
        """
        with tempfile.TemporaryDirectory() as directory:
            mutant = write_mutant(checkpoint, mutation, Path(directory))
            if not self.check_checkpoint(mutant).passed:
                return "found"
            return "no effect" if self._has_equal_responses(checkpoint, mutant) else "missed"

    def _load_eager_model(self, checkpoint: Checkpoint) -> Predictor:
        manifest = self.bundle.manifest
        return self.family.serving.load_eager_model(checkpoint, manifest.limits, manifest.device, "fp32", self.threads)

    def _has_equal_responses(self, checkpoint: Checkpoint, mutant: Checkpoint) -> bool:
        """Return whether both eager models give equal responses to typical requests and to every parity case."""
        verification = self.family.verification
        original_model = self._load_eager_model(checkpoint)
        mutant_model = self._load_eager_model(mutant)
        requests = verification.generate_requests(original_model, EQUIVALENCE_REQUEST_COUNT)
        if original_model.predict(requests) != mutant_model.predict(requests):
            return False
        return all(
            verification.predict_case(original_model, case) == verification.predict_case(mutant_model, case)
            for case in verification.plan_parity(original_model, original_model).cases
        )
