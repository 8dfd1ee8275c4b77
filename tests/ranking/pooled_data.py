"""A generated log in which lists and vectors decide the labels, and whose test period has only new items.

liked     a rating of 4 or more, which an item gets if "drama" is among its genres
watched   the sign of a linear function of the item's vector
shared    whether the user's interests have "news", or else the sign of the first number of the user's vector
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GENRES = ["drama", *(f"genre {index}" for index in range(11))]
INTERESTS = ["news", "music", "sport", "travel"]
VECTOR_SIZE = 24
KNOWN_ITEM_COUNT = 1500
NEW_ITEM_COUNT = 300
USER_COUNT = 500
START_TIME = 1_700_000_000
TRAINING_ROW_COUNT = 6000
TEST_ROW_COUNT = 1500
LABEL_NOISE = 0.05

SPEC = f"""\
log = "log.parquet"
split_at = {START_TIME + TRAINING_ROW_COUNT - 1}
user = "user"
item = "item"
time = "time"
labels = ["watched", "liked", "shared"]
label_rules = {{ liked = {{ column = "rating", min = 4 }} }}
features = ["rating", "query"]
numeric = ["rating"]
multi_valued = {{ genres = "|", query = " " }}
vectors = ["embedding", "taste"]
users = {{ file = "users.parquet", features = ["interests", "taste"] }}
items = {{ file = "items.parquet", features = ["genres", "embedding"] }}
"""


def write_pooled_impressions(directory):
    """Write the log and its two tables, and return the TOML file that describes them."""
    rng = np.random.default_rng(0)
    item_count = KNOWN_ITEM_COUNT + NEW_ITEM_COUNT
    genres = [rng.choice(GENRES, rng.integers(7), replace=False).tolist() for _ in range(item_count)]
    standard_vectors = rng.normal(size=(item_count, VECTOR_SIZE))
    interests = [rng.choice(INTERESTS, rng.integers(3), replace=False).tolist() for _ in range(USER_COUNT)]
    tastes = rng.normal(size=(USER_COUNT, 3))

    row_count = TRAINING_ROW_COUNT + TEST_ROW_COUNT
    users = rng.integers(USER_COUNT, size=row_count)
    items = rng.integers(KNOWN_ITEM_COUNT, size=row_count)
    items[TRAINING_ROW_COUNT:] = rng.integers(KNOWN_ITEM_COUNT, item_count, TEST_ROW_COUNT)

    def add_noise(labels):
        return np.array(labels) ^ (rng.random(row_count) < LABEL_NOISE)

    tables = {
        "log": {
            "user": users,
            "item": items,
            "time": START_TIME + np.arange(row_count),
            "query": [" ".join(rng.choice(list("abc"), rng.integers(3))) for _ in range(row_count)],
            "rating": 1 + 3 * add_noise(["drama" in genres[item] for item in items]) + rng.integers(2, size=row_count),
            "watched": add_noise(standard_vectors[items] @ rng.normal(size=VECTOR_SIZE) > 0),
            "shared": add_noise(["news" in interests[user] or tastes[user, 0] > 0.5 for user in users]),
        },
        "users": {"user": np.arange(USER_COUNT), "interests": interests, "taste": tastes.tolist()},
        "items": {
            "item": np.arange(item_count),
            "genres": list(map("|".join, genres)),
            "embedding": (100 + 20 * standard_vectors).tolist(),  # neither centered nor of unit scale
        },
    }
    directory.mkdir()
    for name, columns in tables.items():
        pq.write_table(pa.table(columns), directory / f"{name}.parquet")
    (directory / "impressions.toml").write_text(SPEC)
    return directory / "impressions.toml"
