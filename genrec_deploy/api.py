"""The Python API: one function for each command of `genrec-deploy`.

A parameter has the name and the default of the command's option. Three names differ: `--from` is `start_from`, `-o`
is `output`, and repeated `--column ROLE=NAME` options are the mapping `columns`. Progress goes to standard error.
A function imports its heavy dependencies only when it is called. A call in PyTorch with `threads` sets torch's thread
count, and does not restore it.

Every function may raise InputError (bad arguments or input), MachineError (this machine cannot do it) or OSError.
One that runs a gate raises GateError if the gate fails, and `error.report` then holds the result where there is one.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from genrec_deploy.core.arguments import omit_unset, validate_arguments
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import GateError, InputError
from genrec_deploy.core.family import CatalogSource, Predictor
from genrec_deploy.core.schema import Json
from genrec_deploy.data.io.documents import validate_encoding
from genrec_deploy.data.source import DataSource
from genrec_deploy.pipeline.columns import select_catalog_columns, select_log_columns

if TYPE_CHECKING:
    from genrec_deploy.artifacts.writer import ArtifactWriter
    from genrec_deploy.pipeline.catalog import CatalogUpdateResult
    from genrec_deploy.pipeline.evaluate import EvaluationResult
    from genrec_deploy.pipeline.import_checks import ImportResult
    from genrec_deploy.pipeline.inspection import CatalogDescription
    from genrec_deploy.pipeline.recipe.releases import ReleaseEntry
    from genrec_deploy.pipeline.recipe.result import RecipeResult
    from genrec_deploy.pipeline.tradeoff import TradeoffResult
    from genrec_deploy.pipeline.triton.repository import PackagedModel
    from genrec_deploy.retrieval.tokenizers.result import TokenizeResult
    from genrec_deploy.runtime.describe import ArtifactDescription, ArtifactSummary
    from genrec_deploy.runtime.machine import MachineDiagnosis
    from genrec_deploy.verify.schema import Report

__all__ = [
    "build_engines",
    "diagnose_machine",
    "distill_student",
    "evaluate_model",
    "export_bundle",
    "import_checkpoint",
    "init_ranker",
    "inspect_artifact",
    "list_releases",
    "measure_tradeoff",
    "package_bundles",
    "predict_file",
    "run_recipe",
    "serve_bundles",
    "switch_release",
    "tokenize_items",
    "train_model",
    "update_catalog",
    "verify_bundles",
]

# An empty string is rejected: as `data` or `baseline`, it would silently disable a gate.
PathLike = Annotated[str, Field(min_length=1)] | Annotated[Path, Field(strict=True)]
Columns = Mapping[str, str]  # role -> column name, such as {"user": "customer_id"}
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0)]  # infinity is allowed
Seed = Annotated[int, Field(ge=0, lt=2**32)]
ThreadCount = Annotated[int, Field(ge=1, le=1024)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]


@validate_arguments
def import_checkpoint(
    file: PathLike,
    *,
    output: PathLike,
    catalog: PathLike | None = None,
    teacher: PathLike | None = None,
    preset: PathLike | None = None,
    layout: PathLike | None = None,
    codebook_size: Sequence[Annotated[int, Field(ge=1, le=65_536)]] = (),
    users: PathLike | None = None,
    prompt: str | None = None,
    prompt_file: PathLike | None = None,
    separator: str | None = None,
    code_names: str | None = None,
    item_end: str | None = None,
    encoder: PathLike | None = None,
    features: PathLike | None = None,
    max_history: Count | None = None,
    no_check_catalog: bool = False,
    expected: PathLike | None = None,
    tolerance: Positive | None = None,
    data: PathLike | None = None,
    sample: Count | None = None,
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> "ImportResult":
    """Convert a model that other code trained into a checkpoint, as the `import` command does.

    Pass exactly one of `catalog` (for a teacher), `teacher` (for a student) and `preset` (for a ranker).

    Raises:
        GateError: The model does not reproduce `expected`, or does not beat the trivial baseline on `data`.
            Nothing is written.
    """
    from genrec_deploy.artifacts.writer import ArtifactWriter
    from genrec_deploy.pipeline import importing
    from genrec_deploy.pipeline.import_checks import ImportChecks, ImportResult

    validate_encoding(encoding)
    columns = columns or {}
    log_columns = select_log_columns(columns) if catalog else columns
    source = _build_source(data, log_columns, encoding, time_format, split_at) if data else None
    check_options = omit_unset(tolerance=tolerance, sample=sample)
    checks = ImportChecks(_to_path(expected), source=source, encoding=encoding, **check_options)
    importing.import_checkpoint(
        Path(file),
        ArtifactWriter(Path(output), force, checks),
        catalog=_to_path(catalog),
        teacher=_to_path(teacher),
        preset=None if preset is None else str(preset),
        layout=None if layout is None else str(layout),
        codebook_size=tuple(codebook_size) or None,
        users=_to_path(users),
        prompt=prompt,
        prompt_file=_to_path(prompt_file),
        separator=separator,
        code_names=code_names,
        item_end=item_end,
        encoder=_to_path(encoder),
        features=_to_path(features),
        max_history=max_history,
        no_check_catalog=no_check_catalog or None,
        columns=select_catalog_columns(columns, has_log=bool(data)) or None,
        encoding=encoding,
    )
    return ImportResult(_summarize_artifact(output), checks.comparison, checks.metrics)


@validate_arguments
def tokenize_items(
    file: PathLike,
    *,
    output: PathLike,
    method: Literal["rq-kmeans", "rq-vae"] | None = None,
    digits: Annotated[int, Field(ge=1, le=15)] | None = None,
    codebook_size: Annotated[int, Field(ge=2, le=65_536)] | None = None,
    text: Sequence[str] = (),
    text_model: PathLike | None = None,
    ids: PathLike | None = None,
    first_id: int | None = None,
    start_from: PathLike | None = None,
    replace_items: bool = False,
    columns: Columns | None = None,
    encoding: str | None = None,
    seed: Seed = 0,
    device: Device = "cpu",
    force: bool = False,
) -> "TokenizeResult":
    """Assign semantic IDs to the items in `file`, from their embeddings or text, as the `tokenize` command does.

    It writes the catalog to `output`, and the tokenizer beside it. `digits` is the number of codebook levels, without
    the collision level. Without `start_from`, it reseeds torch's global generator with `seed`.
    """
    quantizer_options = omit_unset(method=method, digits=digits, codes=codebook_size)
    if start_from and quantizer_options:
        raise InputError(
            "the tokenizer of --from already has its method and sizes. Remove --method, --digits and --codebook-size."
        )
    if replace_items and not start_from:
        raise InputError("--replace-items withdraws items of an earlier catalog. Pass that catalog as --from.")

    from genrec_deploy.retrieval.tokenizers import tokenize
    from genrec_deploy.training.config import RunOptions

    options = tokenize.TokenizeOptions(
        text_model=None if text_model is None else str(text_model),
        fields=tuple(text),
        ids=_to_path(ids),
        first_id=first_id,
        replace_items=replace_items,
        **quantizer_options,
    )
    run = RunOptions(device, seed, start_from=_to_path(start_from))
    return tokenize.tokenize_items(_build_source(file, columns, encoding), _build_writer(output, force), run, options)


@validate_arguments
def train_model(
    preset: PathLike,
    *,
    data: PathLike,
    output: PathLike,
    catalog: PathLike | None = None,
    first_id: int | None = None,
    max_history: Count | None = None,
    start_from: PathLike | None = None,
    epochs: Count | None = None,
    minutes: Positive | None = None,
    save_seconds: NonNegative | None = None,
    seed: Seed = 0,
    device: Device = "cpu",
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> "ArtifactSummary | None":
    """Train a TIGER teacher or a SORT ranker, as the `train` command does.

    The same call resumes an interrupted run. It reseeds torch's global generator from `seed`. `minutes` is the time
    budget for training, and `save_seconds` is the interval between saves of the resume state.

    Returns:
        The checkpoint's summary. Under `torchrun`, None on every rank but 0.
    """
    from genrec_deploy.core.logging import get_process_info
    from genrec_deploy.pipeline import train
    from genrec_deploy.training.config import RunOptions

    catalog_source = None
    if catalog:
        catalog_columns = select_catalog_columns(columns or {}, has_log=True)
        catalog_source = _build_catalog_source(catalog, catalog_columns, encoding, first_id)
        columns = select_log_columns(columns or {})
    elif first_id is not None:
        raise InputError("--first-id numbers the items of a .npy or .pt catalog. Pass that file as --catalog.")
    source = _build_source(data, columns, encoding, time_format, split_at)
    run = RunOptions(device, seed, epochs, minutes, _to_path(start_from), save_seconds)
    train.train_model(str(preset), source, catalog_source, _build_writer(output, force), run, max_history)
    return _summarize_artifact(output) if get_process_info().rank == 0 else None


@validate_arguments
def init_ranker(
    preset: PathLike, *, output: PathLike, max_history: Count | None = None, seed: Seed = 0, force: bool = False
) -> "ArtifactSummary":
    """Write a ranker checkpoint with random weights, as the `init` command does, to measure its size and speed.

    Its items, features and labels are synthetic. It reseeds torch's global generator with `seed`.
    """
    from genrec_deploy.ranking.importers.random_init import init_random_ranker

    init_random_ranker(str(preset), _build_writer(output, force), max_history, seed)
    return _summarize_artifact(output)


@validate_arguments
def distill_student(
    teacher: PathLike,
    *,
    data: PathLike,
    output: PathLike,
    preset: PathLike = "sid-mlp",
    floor: Annotated[float, Field(ge=0, le=2)] | None = None,
    sample: Count | None = None,
    cache: PathLike | None = None,
    start_from: PathLike | None = None,
    epochs: Count | None = None,
    minutes: Positive | None = None,
    save_seconds: NonNegative | None = None,
    seed: Seed = 0,
    device: Device = "cpu",
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> "ArtifactSummary | None":
    """Distill the checkpoint `teacher` into a Sid-Mlp student, as the `distill` command does.

    It resumes, reseeds torch's global generator, and uses `minutes` and `save_seconds` as `train_model` does.

    Returns:
        The student checkpoint's summary. Under `torchrun`, None on every rank but 0.

    Raises:
        GateError: The student retains less than `floor` of the teacher's NDCG@10, or the teacher does not beat
            popularity. The checkpoint is still written, and `error.report` is its summary.
    """
    from genrec_deploy.core.logging import get_process_info
    from genrec_deploy.retrieval.training import distillation
    from genrec_deploy.training.config import RunOptions

    source = _build_source(data, columns, encoding, time_format, split_at)
    run = RunOptions(device, seed, epochs, minutes, _to_path(start_from), save_seconds)
    options = distillation.DistillationOptions(str(preset), floor, _to_path(cache), **omit_unset(sample=sample))
    failures = distillation.distill_student(Path(teacher), source, _build_writer(output, force), run, options)
    if get_process_info().rank != 0:
        return None
    summary = _summarize_artifact(output)
    if failures:
        raise GateError(f"{'; '.join(failures)}. The checkpoint is kept at {output}.", summary)
    return summary


@validate_arguments
def evaluate_model(
    model: PathLike,
    *,
    data: PathLike,
    split: Literal["test", "validation"] = "test",
    sample: Count | None = None,
    beam: int | None = None,
    exclude_seen: bool = False,
    boosted_trees: bool = False,
    threads: ThreadCount | None = None,
    device: Device | None = None,
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
) -> "EvaluationResult":
    """Measure a checkpoint or a bundle, and a trivial baseline, on held-out data, as the `evaluate` command does."""
    from genrec_deploy.artifacts.manifest import read_manifest
    from genrec_deploy.pipeline import evaluate

    source = _build_source(data, columns, encoding, time_format, split_at)
    family = read_manifest(Path(model)).family
    load_options = omit_unset(threads=threads, device=device, beam=beam)
    metrics = evaluate.evaluate_model(Path(model), source, sample, split, exclude_seen, boosted_trees, **load_options)
    return evaluate.EvaluationResult(family, metrics)


@validate_arguments
def measure_tradeoff(
    checkpoint: PathLike,
    *,
    data: PathLike,
    beam: Sequence[int] = (),
    history: Sequence[Count] = (),
    target: str = "onnx",
    device: Device | None = None,
    precision: Precision = "fp32",
    batch: BatchSize | None = None,
    sample: Count | None = None,
    seconds: Positive | None = None,
    threads: ThreadCount | None = None,
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
) -> "TradeoffResult":
    """Measure quality and latency for each beam width and history length, as the `tradeoff` command does.

    It exports a temporary bundle for each beam width. `seconds` is the timing duration of each row of the result.
    """
    from genrec_deploy.pipeline import tradeoff

    source = _build_source(data, columns, encoding, time_format, split_at)
    measurement_options = omit_unset(batch=batch, sample=sample, seconds=seconds, threads=threads)
    sweep = tradeoff.SweepOptions(beam, history, **measurement_options)
    return tradeoff.measure_tradeoff(Path(checkpoint), source, target, device, precision, sweep)


@validate_arguments
def export_bundle(
    checkpoint: PathLike,
    *,
    target: str,
    output: PathLike,
    device: Device | None = None,
    precision: Precision = "fp32",
    beam: int | None = None,
    max_batch: int | None = None,
    max_candidates: int | None = None,
    table_precision: Literal["fp32", "fp16", "int8"] | None = None,
    defer_build: bool = False,
    no_plugins: bool = False,
    force: bool = False,
) -> "ArtifactSummary":
    """Compile a checkpoint into a bundle for one target, as the `export` command does.

    `checkpoint` may name a function that returns a `ModuleSpec`, as "my_models:build_spec". That function is imported
    and called.

    Raises:
        GateError: The bundle fails its smoke test. Nothing is written.
    """
    from genrec_deploy.pipeline import export

    limits = omit_unset(beam=beam, max_batch=max_batch, max_candidates=max_candidates, table_precision=table_precision)
    writer = _build_writer(output, force)
    export.export_bundle(Path(checkpoint), target, writer, device, precision, defer_build, no_plugins, **limits)
    return _summarize_artifact(output)


@validate_arguments
def build_engines(bundle: PathLike) -> "ArtifactSummary":
    """Build a TensorRT bundle's engines for this machine's GPU, in place, as the `build` command does."""
    from genrec_deploy.pipeline import export

    bundle_path = Path(bundle).resolve()  # the path may be ".", a directory that the build replaces
    export.build_engines(bundle_path)
    return _summarize_artifact(bundle_path)


@validate_arguments
def verify_bundles(
    bundles: Annotated[Sequence[PathLike], Field(min_length=1)],
    *,
    data: PathLike | None = None,
    checkpoint: PathLike | None = None,
    min_speedup: Positive | None = None,
    max_p99_ms: Positive | None = None,
    baseline: PathLike | None = None,
    max_slowdown: Positive | None = None,
    max_quality_loss: Positive | None = None,
    report: Sequence[PathLike] = (),
    batch: Sequence[BatchSize] = (),
    concurrency: Sequence[Annotated[int, Field(ge=1, le=256)]] = (),
    seconds: Positive | None = None,
    replay: PathLike | None = None,
    exclude_seen: bool = False,
    threads: ThreadCount | None = None,
    columns: Columns | None = None,
    time_format: str | None = None,
    split_at: str | None = None,
    encoding: str | None = None,
) -> "Report":
    """Check each bundle's parity, quality and latency against eager PyTorch, as the `verify` command does.

    `seconds` is the timing duration for each model and batch size. The files or directories in `report` are written
    whether or not the gates pass. A module's bundle needs its factory as `checkpoint`, such as "my_models:build_spec".

    Raises:
        GateError: A gate failed. `error.report` is the Report.
    """
    from genrec_deploy.verify import reports, runner
    from genrec_deploy.verify.options import VerifyOptions

    baseline_margins = omit_unset(max_slowdown=max_slowdown, max_quality_loss=max_quality_loss)
    if baseline_margins and not baseline:
        raise InputError("--max-slowdown and --max-quality-loss compare with a baseline. Pass --baseline too.")
    options = VerifyOptions(
        batches=tuple(batch),
        concurrency=tuple(concurrency),
        min_speedup=min_speedup,
        max_p99_ms=max_p99_ms,
        exclude_seen=exclude_seen,
        **omit_unset(seconds=seconds),
        **baseline_margins,
    )
    source = _build_source(data, columns, encoding, time_format, split_at) if data else None
    report_paths = [path for destination in report for path in reports.prepare_report_paths(Path(destination))]
    bundle_paths = [Path(bundle) for bundle in bundles]
    baselines = dict.fromkeys(bundle_paths, Path(baseline)) if baseline else None

    result = runner.verify_bundles(
        bundle_paths, options, source, _to_path(checkpoint), threads, _to_path(replay), baselines
    )
    reports.write_reports(result, report_paths)
    if not result.passed:
        raise GateError(result.failures[0], result)
    return result


@validate_arguments
def predict_file(
    model: PathLike,
    *,
    requests: PathLike | None = None,
    data: PathLike | None = None,
    output: PathLike | None = None,
    k: int | None = None,
    beam: int | None = None,
    exclude_seen: bool = False,
    threads: ThreadCount | None = None,
    device: Device | None = None,
    columns: Columns | None = None,
    time_format: str | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> Iterator[list[Json]]:
    """Predict the JSON Lines file `requests`, or each user of the log `data`, as the `predict` command does.

    For `requests`, the result yields batches of responses in order, and "-" reads standard input. A malformed line
    raises InputError after the responses to the lines before it. For `data`, this writes the Parquet file `output`
    before it returns, and the result is empty. For requests in memory, use `genrec_deploy.load(model).predict`.
    """
    from genrec_deploy.runtime.loader import load

    load_model = partial(load, model, threads, device, warm_up_seconds=0, **omit_unset(beam=beam))
    options = omit_unset(k=k, exclude_seen=exclude_seen or None)
    if requests and not (data or output or columns or time_format):
        return _predict_json_lines(load_model, requests, encoding, options)
    if requests or not (data and output):
        raise InputError("pass either --requests, or --data with -o. --column and --time-format apply to --data.")

    from genrec_deploy.pipeline import batch_scoring

    source = _build_source(data, columns, encoding, time_format, None)
    batch_scoring.check_output_path(Path(output), source, force)
    batch_scoring.write_scores(load_model(), source, Path(output), **options)
    return iter(())


def _predict_json_lines(
    load_model: Callable[[], Predictor], requests: PathLike, encoding: str | None, options: Json
) -> Iterator[list[Json]]:
    from genrec_deploy.pipeline.transcoding import Utf8Stream
    from genrec_deploy.runtime.stream import predict_json_lines

    is_stdin = str(requests) == "-"
    with open(sys.stdin.fileno() if is_stdin else requests, "rb", closefd=not is_stdin) as stream:
        stream_name = "standard input" if is_stdin else str(requests)
        utf8_stream = stream if encoding is None else Utf8Stream(stream, stream_name, encoding)
        yield from predict_json_lines(load_model(), utf8_stream, stream_name, **options)


@validate_arguments
def serve_bundles(
    bundles: Annotated[Sequence[PathLike], Field(min_length=1)],
    *,
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1",
    port: Annotated[int, Field(ge=0, le=65535)] = 8000,
    token_file: PathLike | None = None,
    max_queue: Annotated[int, Field(ge=1, le=10**6)] = 1024,
    prefix_cache_mb: Annotated[int, Field(ge=0)] | None = None,
    threads: ThreadCount | None = None,
) -> None:
    """Serve `bundles` over HTTP until the process receives SIGTERM or SIGINT, as the `serve` command does."""
    from genrec_deploy.runtime.loader import load
    from genrec_deploy.server.main import read_token, run_server

    load_model = partial(load, threads=threads, prefix_cache_mb=prefix_cache_mb)
    run_server(list(map(Path, bundles)), load_model, host, port, read_token(_to_path(token_file)), max_queue)


@validate_arguments
def update_catalog(
    bundle: PathLike,
    *,
    catalog: PathLike | None = None,
    attributes: PathLike | None = None,
    output: PathLike,
    checkpoint: PathLike | None = None,
    allow_new_codes: bool = False,
    allow_withdrawal: bool = False,
    first_id: int | None = None,
    columns: Columns | None = None,
    encoding: str | None = None,
    force: bool = False,
) -> "CatalogUpdateResult":
    """Write a copy of `bundle` with a new `catalog`, new `attributes` or both, as the `catalog` command does."""
    from genrec_deploy.pipeline import catalog as catalog_pipeline

    if catalog is None and attributes is None:
        raise InputError("pass --catalog, --attributes or both.")
    permissions = catalog_pipeline.CatalogPermissions(allow_new_codes, allow_withdrawal)
    source = None if catalog is None else _build_catalog_source(catalog, columns, encoding, first_id)
    attribute_source = (
        None if attributes is None else DataSource(Path(attributes), dict(columns or {}), encoding=encoding)
    )
    changes = catalog_pipeline.update_catalog(
        Path(bundle), source, _build_writer(output, force), permissions, _to_path(checkpoint), attribute_source
    )
    return catalog_pipeline.CatalogUpdateResult(_summarize_artifact(output), changes)


@validate_arguments
def package_bundles(
    bundles: Annotated[Sequence[PathLike], Field(min_length=1)],
    *,
    output: PathLike,
    name: Sequence[str] = (),
    instances: Annotated[int, Field(ge=1, le=64)] = 1,
    threads: ThreadCount | None = None,
    queue_delay: Annotated[int, Field(ge=0, le=10**7)] = 0,
    force: bool = False,
) -> "list[PackagedModel]":
    """Add bundles to the Triton Inference Server model repository `output`, as the `package` command does.

    `name` has one model name per bundle, or is empty. `queue_delay` is in microseconds.
    """
    from genrec_deploy.pipeline.triton import repository

    server_options = repository.ServerOptions(instances, threads, queue_delay)
    return repository.package_bundles([Path(bundle) for bundle in bundles], Path(output), server_options, name, force)


@validate_arguments
def run_recipe(recipe: PathLike, *, output: PathLike | None = None, force: bool = False) -> "RecipeResult":
    """Run the changed steps of a recipe, and verify and release its bundles, as the `run` command does.

    A step that trains, fits a tokenizer or draws random weights reseeds torch's global generator.

    Raises:
        GateError: A gate failed, so nothing was released. `error.report` is the RecipeResult.
    """
    from genrec_deploy.pipeline.recipe import runner

    result = runner.run_recipe(str(recipe), _to_path(output), force)
    if result.failures:
        raise GateError(f"{result.failures[0]}. The run's artifacts are kept in {result.folder}.", result)
    return result


@validate_arguments
def list_releases(directory: PathLike) -> "list[ReleaseEntry]":
    """Return the releases in a recipe's release directory, oldest first, as the `release` command does."""
    from genrec_deploy.pipeline.recipe.releases import ReleaseStore

    return ReleaseStore(Path(directory)).list_entries()


@validate_arguments
def switch_release(directory: PathLike, *, to: Count | None = None) -> "list[ReleaseEntry]":
    """Point `current` at release number `to`, or without `to` roll back by one, and return the releases.

    These are the commands `release --to` and `release --back`.
    """
    from genrec_deploy.pipeline.recipe.releases import ReleaseStore

    store = ReleaseStore(Path(directory))
    store.switch_current(to)
    return store.list_entries()


@validate_arguments
def inspect_artifact(
    path: PathLike, *, columns: Columns | None = None, encoding: str | None = None
) -> "ArtifactDescription | CatalogDescription":
    """Describe a checkpoint, a bundle or a catalog file, as the `inspect` command does.

    It reads every file of a checkpoint or a bundle, to check its hash. `columns` and `encoding` are for a catalog.
    """
    from genrec_deploy.pipeline.inspection import describe_path

    return describe_path(_build_catalog_source(path, columns, encoding))


def diagnose_machine() -> "MachineDiagnosis":
    """Return which targets can export and run on this machine, as the `doctor` command does."""
    from genrec_deploy.runtime import machine

    return machine.diagnose_machine()


def _to_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _build_source(
    path: PathLike,
    columns: Columns | None,
    encoding: str | None,
    time_format: str | None = None,
    split_at: str | None = None,
) -> DataSource:
    validate_encoding(encoding)
    return DataSource(Path(path), dict(columns or {}), time_format, split_at, encoding=encoding)


def _build_catalog_source(
    path: PathLike, columns: Columns | None, encoding: str | None, first_id: int | None = None
) -> CatalogSource:
    validate_encoding(encoding)
    return CatalogSource(Path(path), dict(columns or {}), encoding, first_id)


def _build_writer(output: PathLike, force: bool) -> "ArtifactWriter":
    from genrec_deploy.artifacts.writer import ArtifactWriter

    return ArtifactWriter(Path(output), force)


def _summarize_artifact(path: PathLike) -> "ArtifactSummary":
    from genrec_deploy.runtime.describe import summarize_artifact

    return summarize_artifact(Path(path))
