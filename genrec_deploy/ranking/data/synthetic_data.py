"""Generates a synthetic impression log with learnable structure, for the demo and the tests."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

SECONDS_PER_DAY = 86_400
START_TIMESTAMP = 1_700_000_000
LOG_DURATION_SECONDS = 10 * SECONDS_PER_DAY
TEST_START_TIMESTAMP = START_TIMESTAMP + 8 * SECONDS_PER_DAY
PURCHASE_DELAY_SECONDS = 3600

CATEGORY_COUNT = 8
CANDIDATES_PER_REQUEST = 4
SCENES = ("home", "search")
AGE_GROUPS = ("18-24", "25-34", "35-44")

# The terms of the click logit, apart from each user's and each item's random bias.
BASE_CLICK_LOGIT = -1.5
AGE_GROUP_WEIGHT = 0.3
FAVORITE_CATEGORY_WEIGHT = 2.5
SCENE_WEIGHT = 0.7

BASE_PURCHASE_LOGIT = 2  # for a clicked item with the price 1

LOG_HEADER = "user,item,time,scene,click,purchase,purchase_time"
SPEC_TOML = """\
train = "train.csv"
test = "test.csv"
user = "user"
item = "item"
time = "time"
labels = ["click", "purchase"]
label_time = { purchase = "purchase_time" }
features = ["scene"]
numeric = ["price"]
users = { file = "users.csv", features = ["age"] }
items = { file = "items.csv", features = ["category", "price"] }
"""


class SyntheticItems(NamedTuple):
    """The attributes of each item. The click biases are latent, and are not written to any file."""

    categories: np.ndarray
    click_biases: np.ndarray
    prices: np.ndarray


def write_synthetic_impressions(output_directory: Path, users: int, items: int, seed: int) -> Path:
    """Write a log with `users` users and `items` items as CSV files, and return the TOML file that describes it.

    A model can infer a user's click bias and favorite category only from that user's history.
    """
    rng = np.random.default_rng(seed)
    catalog = SyntheticItems(
        categories=rng.integers(CATEGORY_COUNT, size=items),
        click_biases=rng.normal(0, 0.5, items),
        prices=rng.lognormal(3, 1, items).round(2),
    )
    age_groups = rng.integers(len(AGE_GROUPS), size=users)

    user_lines = [f"u{user},{AGE_GROUPS[age_groups[user]]}" for user in range(users)]
    item_lines = [f"{item},c{catalog.categories[item]},{catalog.prices[item]}" for item in range(items)]
    lines_by_file = {
        "train": [LOG_HEADER],
        "test": [LOG_HEADER],
        "users": ["user,age", *user_lines],
        "items": ["item,category,price", *item_lines],
    }
    for user in range(users):
        for timestamp, line in _generate_user_impressions(rng, user, age_groups[user], catalog):
            lines_by_file["train" if timestamp < TEST_START_TIMESTAMP else "test"].append(line)

    output_directory.mkdir(parents=True, exist_ok=True)
    for name, lines in lines_by_file.items():
        (output_directory / f"{name}.csv").write_text("\n".join(lines) + "\n")
    spec_path = output_directory / "impressions.toml"
    spec_path.write_text(SPEC_TOML)
    return spec_path


def _generate_user_impressions(
    rng: np.random.Generator, user: int, age_group: int, catalog: SyntheticItems
) -> Iterator[tuple[int, str]]:
    """Yield the timestamp and the CSV line of each impression of `user`, oldest first."""
    user_bias = rng.normal(AGE_GROUP_WEIGHT * age_group + BASE_CLICK_LOGIT, 1)
    favorite_category = rng.integers(CATEGORY_COUNT)
    request_count = 3 + rng.geometric(0.2)
    timestamps = START_TIMESTAMP + np.sort(rng.integers(LOG_DURATION_SECONDS, size=request_count))
    for timestamp in timestamps.tolist():
        items = rng.integers(len(catalog.prices), size=CANDIDATES_PER_REQUEST)
        scene = rng.integers(len(SCENES))
        is_favorite = catalog.categories[items] == favorite_category
        click_logits = (
            user_bias + catalog.click_biases[items] + FAVORITE_CATEGORY_WEIGHT * is_favorite + SCENE_WEIGHT * scene
        )
        purchase_logits = BASE_PURCHASE_LOGIT - np.log(catalog.prices[items])
        clicks = rng.logistic(size=CANDIDATES_PER_REQUEST) < click_logits
        purchases = clicks & (rng.logistic(size=CANDIDATES_PER_REQUEST) < purchase_logits)
        for item, click, purchase in zip(items.tolist(), clicks.tolist(), purchases.tolist(), strict=True):
            purchase_time = timestamp + PURCHASE_DELAY_SECONDS if purchase else ""
            yield timestamp, f"u{user},{item},{timestamp},{SCENES[scene]},{click:d},{purchase:d},{purchase_time}"
