"""Time SORT, eager and exported, from request to response, with random weights and generated requests."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import genrec_deploy
from benchmarks.common import Row, compare_latencies, format_rows
from genrec_deploy import api
from genrec_deploy.core.schema import Json
from genrec_deploy.ranking.evaluation.parity_cases import generate_requests
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.verify.timing import TimedCall

BASELINE_NAME = "eager"
PREFILLED_SUFFIX = ", prefilled"  # marks the rows that time `score` and not `predict`
BATCH_COUNT = 3  # for each history length and batch size


def _make_score_call(model: Ranker, batches: list[list[Json]]) -> TimedCall:
    """Prefill the single request of each of `batches`, and return a call that only scores a batch's candidates."""
    contexts = {id(request): model.prefill(request) for (request,) in batches}

    def score_candidates(batch: list[Json]) -> Json:
        request = batch[0]
        return model.score(contexts[id(request)], request["candidates"])

    return score_candidates


def time_rankers(
    models: Mapping[str, Ranker], event_counts: list[int], candidate_count: int, batch_sizes: list[int], seconds: float
) -> Iterator[Row]:
    """Yield the latency of `predict` for each model, history length and batch size, and of `score` at batch size 1.

    `models` must include `BASELINE_NAME`.
    """
    for event_count in event_counts:
        for batch_size in batch_sizes:
            request_sizes = [(event_count, candidate_count)] * batch_size
            batches = [generate_requests(models[BASELINE_NAME], request_sizes, seed) for seed in range(BATCH_COUNT)]
            calls: dict[str, TimedCall] = {name: model.predict for name, model in models.items()}
            if batch_size == 1:
                for name, model in models.items():
                    calls[name + PREFILLED_SUFFIX] = _make_score_call(model, batches)
            yield from compare_latencies(calls, BASELINE_NAME, batches, seconds, events=event_count, batch=batch_size)


def main() -> None:
    """Create and export a ranker in a temporary directory, and print its latencies."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--preset", default="sort-base", help="a ranker preset's name, or a TOML file")
    parser.add_argument(
        "--events", type=int, nargs="+", default=[64, 1024], help="history lengths; the largest is the model's maximum"
    )
    parser.add_argument("--candidates", type=int, default=128, help="candidates per request")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="requests per call")
    parser.add_argument("--target", nargs="*", default=["onnx", "aoti"], help="the export targets")
    parser.add_argument("--threads", type=int, default=2, help="the thread count of every model")
    parser.add_argument("--seconds", type=float, default=3, help="the timing duration per row")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        paths = {name: Path(directory, name) for name in (BASELINE_NAME, *args.target)}
        api.init_ranker(args.preset, output=paths[BASELINE_NAME], max_history=max(args.events))
        for target in args.target:
            api.export_bundle(paths[BASELINE_NAME], target=target, output=paths[target])
        models = {
            name: genrec_deploy.load(path, threads=args.threads, prefix_cache_mb=0) for name, path in paths.items()
        }
        rows = list(time_rankers(models, args.events, args.candidates, args.batch, args.seconds))
    print(format_rows(rows, args.json))


if __name__ == "__main__":
    main()
