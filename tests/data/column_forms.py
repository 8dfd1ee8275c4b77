"""The forms that a request's column can have, and the limits that select how it is encoded."""

import numpy as np
import pyarrow as pa

# Below these limits, the encoders skip their vectorized paths.
VECTORIZATION_LIMITS = (
    "genrec_deploy.data.ids.MAX_DICT_QUERY_COUNT",
    "genrec_deploy.data.ids.MAX_FORMATTED_INTEGER_COUNT",
    "genrec_deploy.ranking.data.features.MAX_UNDEDUPLICATED_VALUE_COUNT",
    "genrec_deploy.ranking.inference.requests.MAX_UNVECTORIZED_COUNT",
)


def build_chunked_array(values):
    array = pa.array(values)
    return pa.chunked_array([array[:1], array[1:]])


# Each takes a list whose values have one type, apart from None.
COLUMN_FORMS = {
    "list": list,
    "tuple": tuple,
    "numpy": np.array,
    "numpy strided": lambda values: np.array(values).repeat(2)[::2],
    "numpy objects": lambda values: np.array(values, object),
    "numpy scalars": lambda values: list(np.array(values)),
    "arrow": pa.array,
    "arrow slice": lambda values: pa.array(values + values)[len(values) :],
    "arrow chunks": build_chunked_array,
    "arrow dictionary": lambda values: pa.array(values).dictionary_encode(),
    "arrow list scalar": lambda values: pa.array([values[:1], values], pa.large_list(pa.array(values).type))[1],
}


def force_vectorization(monkeypatch):
    """Make the smallest batches take the vectorized paths, in several chunks."""
    for limit in VECTORIZATION_LIMITS:
        monkeypatch.setattr(limit, 0)
    for module in ("ids", "id_lookup"):
        monkeypatch.setattr(f"genrec_deploy.data.{module}.CHUNK_SIZE", 7)


def draw_form(random, form):
    """Return the converter of `form`, or a random one if `form` is "mixed"."""
    return random.choice(list(COLUMN_FORMS.values())) if form == "mixed" else COLUMN_FORMS[form]
