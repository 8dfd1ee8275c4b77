"""A ranker's labels, items and features, for `inspect`."""

from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block, TextTable
from genrec_deploy.ranking.catalog.tables import FeatureTables

FEATURE_SOURCES = {"item": "item table", "context": "history, candidates", "outcome": "history", "profile": "profile"}
VALUE_UNITS = {
    "a category": "categories",
    "a number": "buckets",
    "a list": "categories, in lists",
    "a vector": "dimensions",
}


def describe_inputs(tables: FeatureTables) -> Json:
    """Return the labels, the item counts, and each feature that a user supplies."""
    schema = tables.schema
    features = [
        {
            "name": feature.name,
            "in": FEATURE_SOURCES[feature.kind],
            "numeric": feature.edges is not None,
            "values": feature.values,
            "unit": VALUE_UNITS[feature.type_description],
        }
        for feature in schema.all_features
        if feature.kind in FEATURE_SOURCES
    ]
    return {
        "labels": schema.labels,
        "items": len(tables.ids),
        "items_with_embeddings": schema.items,
        "features": features,
    }


def tabulate_inputs(description: Json) -> list[Block]:
    """Return summary lines and a table of features for `description["inputs"]`, a result of `describe_inputs`."""
    inputs = description["inputs"]
    rows = [
        [feature["name"], feature["in"], f"{feature['values']:,} {feature['unit']}"] for feature in inputs["features"]
    ]
    return [
        f"labels: {', '.join(inputs['labels'])}",
        f"items: {inputs['items']:,}, of which {inputs['items_with_embeddings']:,} have their own embedding",
        TextTable(["feature", "source", "values"], rows, text_column_count=2),
    ]
