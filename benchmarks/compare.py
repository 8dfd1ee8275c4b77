"""Time your checkpoints and bundles side by side, and measure the peak memory of each."""

import argparse
from pathlib import Path

from benchmarks.common import REQUEST_POOL_SIZE, Row, compare_latencies, format_rows
from genrec_deploy.artifacts.manifest import Bundle, open_artifact, open_bundle
from genrec_deploy.data.source import DataSource
from genrec_deploy.runtime.loader import open_model
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.verify.memory import measure_peak_megabytes
from genrec_deploy.verify.timing import sample_batches


def compare_artifacts(
    paths: dict[str, Path], data_path: Path | None, batch_sizes: list[int], threads: int, seconds: float
) -> list[Row]:
    """Return the latency and the peak memory of each artifact at each batch size.

    Args:
        paths: The artifacts by name. The first is the baseline. The last must be a bundle: a checkpoint's memory is
            measured with that bundle's settings.
        data_path: The log whose test split supplies the requests, or None to generate them.
        seconds: The timing duration for each model and batch size.
    """
    artifacts = {name: open_artifact(path) for name, path in paths.items()}
    last_bundle = open_bundle(list(paths.values())[-1])
    models = {name: open_model(artifact, threads) for name, artifact in artifacts.items()}
    baseline_name = next(iter(models))
    baseline_model = models[baseline_name]

    family = get_family(last_bundle.manifest.family)
    if data_path:
        source = DataSource(data_path)
        requests = list(family.evaluation.load_eval_set(source, baseline_model, "test", REQUEST_POOL_SIZE).requests)
    else:
        requests = family.verification.generate_requests(baseline_model, REQUEST_POOL_SIZE)
    batches_by_size = [sample_batches(requests, batch_size) for batch_size in batch_sizes]

    first_batches = [batches[0] for batches in batches_by_size]
    peak_megabytes = {}
    for name, artifact in artifacts.items():
        bundle = artifact if isinstance(artifact, Bundle) else last_bundle
        peak_megabytes[name] = measure_peak_megabytes(artifact, bundle, threads, first_batches, {})

    calls = {name: model.predict for name, model in models.items()}
    rows = []
    for index, batch_size in enumerate(batch_sizes):
        for row in compare_latencies(calls, baseline_name, batches_by_size[index], seconds, batch=batch_size):
            rows.append(row | {"peak_mb": peak_megabytes[row["model"]][index]})
    return rows


def main() -> None:
    """Compare the artifacts on the command line, and print the rows."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", help="the first is the baseline; the last must be a bundle")
    parser.add_argument("--data", type=Path, help="a log, as for `evaluate`; without it, requests are generated")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32], help="requests per call")
    parser.add_argument("--threads", type=int, default=2, help="the thread count of every model")
    parser.add_argument("--seconds", type=float, default=2, help="the timing duration per model and batch size")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    paths = {str(path): path for path in args.models}
    rows = compare_artifacts(paths, args.data, args.batch, args.threads, args.seconds)
    print(format_rows(rows, args.json))


if __name__ == "__main__":
    main()
