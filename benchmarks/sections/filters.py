"""The time and the quality of filtered retrieval."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import genrec_deploy
from benchmarks.common import Row, compare_latencies, generate_mixed_requests
from benchmarks.sections import models, scale
from benchmarks.workspace import Workspace
from genrec_deploy.core.schema import Json
from genrec_deploy.data.io.tables import open_database
from genrec_deploy.verify.timing import sample_batches

TIMING_SECONDS = 2
REQUEST_COUNT = 256
EXCLUDED_COUNT = 200
ALLOWED_COUNT = 1000
NEW_FILTER_COUNT = 5
KEPT_FRACTIONS = (0.5, 0.01, 0.001)
RECALL_USER_COUNT = 100
K = 10


def _add_attributes(workspace: Workspace, item_count: int) -> Path:
    """Return a student bundle whose items have one of 20 genres and one of 5 regions."""
    with open_database() as database:
        select_list = "i AS item, hash(i) % 20 AS genre, hash(-i) % 5 AS region"
        rows = database.sql(f"SELECT {select_list} FROM range({item_count}) t(i)")
        rows.write_parquet(str(workspace.directory / "attributes.parquet"))
    name = f"attributes-{item_count}"
    workspace.build_artifact(
        name, "catalog", scale.get_student_bundle(workspace, item_count), "--attributes", "attributes.parquet"
    )
    return workspace.directory / name


def _time_request(model: Any, request: Json) -> float:
    start = time.perf_counter()
    model.predict([request])
    return time.perf_counter() - start


def time_filters(workspace: Workspace) -> Iterator[Row]:
    """Yield the time of each kind of filter relative to no filter, and the time of the first filtered requests."""
    for item_count in (scale.SMALL_ITEM_COUNT, scale.LARGE_ITEM_COUNT):
        model = genrec_deploy.load(_add_attributes(workspace, item_count), workspace.threads)
        requests = generate_mixed_requests(model, REQUEST_COUNT)
        first_seconds = _time_request(model, requests[0] | {"exclude": ["0"]})
        new_filters = [{"filter": {"genre": [genre, 19], "region": 0}} for genre in range(NEW_FILTER_COUNT)]
        new_filter_seconds = np.median([_time_request(model, requests[0] | fields) for fields in new_filters])
        for batch_size in (1, 32):
            cells = _compare_filters(model, requests, batch_size)
            if batch_size == 1:
                cells["New attribute filter"] = f"{new_filter_seconds * 1e3:,.1f} ms"
                cells["First filter after `load`"] = f"{first_seconds * 1e3:,.1f} ms"
            yield {"Items": f"{item_count:,}", "Batch": batch_size} | cells


def _compare_filters(model: Any, requests: list[Json], batch_size: int) -> Row:
    rng = np.random.default_rng(0)

    def draw_items(count: int) -> list[str]:
        return list(map(str, rng.integers(len(model.assets.catalog), size=count).tolist()))

    variants = [
        {
            "No filter": request,
            f"{EXCLUDED_COUNT} excluded": request | {"exclude": draw_items(EXCLUDED_COUNT)},
            f"{ALLOWED_COUNT:,} allowed": request | {"allow": draw_items(ALLOWED_COUNT)},
            "Two attributes": request | {"filter": {"genre": [0, 19], "region": 0}},
        }
        for request in requests
    ]
    calls = {
        title: lambda batch, title=title: model.predict([variant[title] for variant in batch]) for title in variants[0]
    }
    unfiltered, *rows = compare_latencies(calls, "No filter", sample_batches(variants, batch_size), TIMING_SECONDS)
    return {"No filter": f"{unfiltered['p50_ms']:.2f} ms"} | {
        row["model"]: f"{1 / row['speedup']:.2f}x" for row in rows
    }


def evaluate_filtered_search(workspace: Workspace) -> Iterator[Row]:
    """Yield how often a response is complete under random allow lists, and its recall of the exact filtered top 10."""
    student = models.distill_instruments_student(workspace, "sid-mlp")
    log_path = workspace.get_data_path(models.INSTRUMENTS_LOG)
    return measure_filtered_recall(workspace.directory / student, workspace.export_bundle(student), log_path)


def measure_filtered_recall(checkpoint_path: Path, bundle_path: Path, log_path: Path) -> Iterator[Row]:
    """Yield the rows of `evaluate_filtered_search`. The exact results come from scoring every item in eager PyTorch."""
    model = genrec_deploy.load(bundle_path)
    rng = np.random.default_rng(0)
    sequences = list(json.loads(log_path.read_bytes()).values())
    requests = [{"history": sequences[i][:-1]} for i in rng.choice(len(sequences), RECALL_USER_COUNT, replace=False)]
    item_ids = model.assets.catalog.ids.get_ids(np.arange(len(model.assets.catalog)))
    eager = genrec_deploy.load(checkpoint_path)
    beam_items = [response["items"] for response in model.predict(requests, model.limits.beam)]

    for fraction in KEPT_FRACTIONS:
        allow_lists = [rng.choice(item_ids, round(fraction * len(item_ids)), replace=False).tolist() for _ in requests]
        responses = model.predict(
            [request | {"allow": ids} for request, ids in zip(requests, allow_lists, strict=True)], K
        )
        complete_count = post_filtered_count = hit_count = expected_count = 0
        for response, items, scores in zip(
            responses, beam_items, eager.rescore_items(requests, allow_lists), strict=True
        ):
            top_scores = sorted(scores.values(), reverse=True)[:K]
            complete_count += len(response["items"]) == len(top_scores)
            post_filtered_count += sum(item in scores for item in items) >= len(top_scores)
            hit_count += sum(scores[item] >= top_scores[-1] for item in response["items"])
            expected_count += len(top_scores)
        yield {
            "Items kept": f"{fraction:.1%}",
            "Complete responses": f"{complete_count} of {len(requests)}",
            "Recall of the exact top 10": f"{hit_count / expected_count:.1%}",
            "Complete if filtered afterward": f"{post_filtered_count} of {len(requests)}",
        }
