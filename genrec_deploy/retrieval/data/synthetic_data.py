"""A synthetic catalog and interaction log with a learnable pattern, for the demo, the benchmarks and the tests."""

import json
from pathlib import Path

import numpy as np

from genrec_deploy.retrieval.catalog.tables import compute_collision_indices

START_TIMESTAMP = 1_700_000_000  # the time of the first event, in Unix seconds
EVENT_INTERVAL_SECONDS = 3600
CODEBOOKS = (32, 32, 16)  # without the level of collision indices

BASE_SEQUENCE_LENGTH = 4  # a geometric random number of events is added to it
STOP_PROBABILITY = 0.2  # the parameter of that geometric distribution
# Before each event, a uniform draw up to the first threshold keeps the category, a draw between the thresholds moves
# to its successor, and a higher draw moves to a random category.
STAY_THRESHOLD = 0.6
SUCCESSOR_THRESHOLD = 0.9


def generate_codes(item_count: int, codebooks: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Return random semantic IDs (items, len(codebooks) + 1), whose last code is the collision index.

    The codes are skewed toward 0. Early levels have a high fan-out, and late levels a low one.
    """
    columns = [(codebook_size * rng.random(item_count) ** 2).astype(int) for codebook_size in codebooks]
    codes = np.stack(columns, 1)
    return np.column_stack([codes, compute_collision_indices(codes)])


def generate_sequences(codes: np.ndarray, user_count: int, rng: np.random.Generator) -> list[list[int]]:
    """Return each user's items, as row indices of `codes`.

    Items with the same first code form a category, and each category has a fixed successor. At each event, the user
    stays in the category, moves to its successor, or moves to a random category.
    """
    _, item_categories = np.unique(codes[:, 0], return_inverse=True)
    category_count = int(item_categories.max()) + 1
    items_by_category = [np.flatnonzero(item_categories == category) for category in range(category_count)]
    successors = rng.permutation(category_count)

    sequences = []
    for length in BASE_SEQUENCE_LENGTH + rng.geometric(STOP_PROBABILITY, user_count):
        category = rng.integers(category_count)
        sequence = []
        for transition_draw, item_draw in rng.random((length, 2)):
            if transition_draw >= SUCCESSOR_THRESHOLD:
                category = rng.integers(category_count)
            elif transition_draw > STAY_THRESHOLD:
                category = successors[category]
            category_items = items_by_category[category]
            item_index = int(len(category_items) * item_draw**3)  # the cube makes the first items the most popular
            sequence.append(int(category_items[item_index]))
        sequences.append(sequence)
    return sequences


def write_synthetic_log(output_directory: Path, user_count: int, item_count: int, seed: int) -> tuple[Path, Path]:
    """Write log.csv and catalog.json into `output_directory`, and return their paths in that order."""
    rng = np.random.default_rng(seed)
    codes = generate_codes(item_count, CODEBOOKS, rng)
    output_directory.mkdir(parents=True, exist_ok=True)

    catalog_path = output_directory / "catalog.json"
    catalog_path.write_text(json.dumps({str(item): item_codes for item, item_codes in enumerate(codes.tolist())}))

    log_path = output_directory / "log.csv"
    with log_path.open("w") as file:
        file.write("user,item,time\n")
        for user, sequence in enumerate(generate_sequences(codes, user_count, rng)):
            for event_index, item in enumerate(sequence):
                timestamp = START_TIMESTAMP + user + EVENT_INTERVAL_SECONDS * event_index
                file.write(f"u{user},{item},{timestamp}\n")
    return log_path, catalog_path
