"""The schema of the JSON file that `import --features` takes, and the synthetic tables that `init` uses."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from genrec_deploy.core.schema import StrictModel
from genrec_deploy.data.ids import IdIndex, convert_ids_to_strings
from genrec_deploy.ranking.catalog.tables import FeatureTables
from genrec_deploy.ranking.config import Feature
from genrec_deploy.ranking.data.features import (
    Vocabularies,
    bucketize_values,
    build_numeric_feature,
    build_schema,
    normalize_category,
)

SYNTHETIC_ITEM_COUNT = 100_000
SYNTHETIC_CATEGORY_COUNT = 100

FeatureValue = str | int | float | bool


class FeatureDescription(StrictModel):
    """One feature of an external model."""

    kind: Literal["item", "context", "profile"]
    values: list[FeatureValue] | None = None  # a categorical feature's values, in the order of their embedding rows
    edges: list[float] | None = None  # a numeric feature's bucket edges
    by_item: list[FeatureValue | None] | None = None  # an item feature's value for each item

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if (self.values is None) == (self.edges is None):
            raise ValueError('give "values" or "edges", but not both')
        if (self.kind == "item") != (self.by_item is not None):
            raise ValueError('"by_item" is required for the kind "item", and is not allowed for other kinds')
        if self.edges is not None:
            if self.edges != sorted(set(self.edges)):
                raise ValueError('"edges" must be strictly increasing')
            if any(isinstance(value, str) for value in self.by_item or []):
                raise ValueError('"by_item" must hold numbers for a feature with "edges"')
        elif self.values:
            distinct_values = {normalize_category(value) for value in self.values} - {""}
            if len(distinct_values) < len(self.values):
                raise ValueError('"values" has a duplicate or an empty value')
        return self


class InputDescription(StrictModel):
    """Maps the rows of an external model's embedding tables to item IDs and feature values."""

    labels: list[str] = Field(min_length=1)
    items: list[str | int] = Field(min_length=1)  # the IDs for the item embedding table's rows, from row 1
    features: dict[str, FeatureDescription] = {}

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        names = ["item", "time", *self.labels, *self.features]
        if len(set(names)) < len(names):
            raise ValueError('each label and feature needs a unique name, other than "item" and "time"')
        for name, feature in self.features.items():
            if feature.by_item is not None and len(feature.by_item) != len(self.items):
                raise ValueError(f'"by_item" of {name} has {len(feature.by_item)} values for {len(self.items)} items')
        return self

    def build_tables(self, location: object) -> FeatureTables:
        """Return the tables for this description. `location` names it in error messages."""
        vocabularies = self._build_vocabularies()
        columns = [np.arange(1, len(self.items) + 1)]
        for feature in vocabularies.schema.get_features("item"):
            item_values = self.features[feature.name].by_item or []
            if feature.edges is None:
                columns.append(np.asarray(vocabularies.encode_values(feature, item_values)))
            else:
                columns.append(bucketize_values(feature, np.array(item_values, float)))
        ids = IdIndex.from_strings(convert_ids_to_strings(self.items), location)
        return FeatureTables.from_columns(vocabularies, ids, columns)

    def _build_vocabularies(self) -> Vocabularies:
        features = []
        vocabulary_values = {}
        for name, description in self.features.items():
            if description.edges is None:
                vocabulary_values[name] = [normalize_category(value) for value in description.values or []]
                features.append(Feature(name=name, kind=description.kind, values=len(vocabulary_values[name])))
            else:
                features.append(build_numeric_feature(name, description.kind, description.edges))
        return Vocabularies(build_schema(len(self.items), self.labels, features), vocabulary_values)


def build_synthetic_tables() -> FeatureTables:
    """Return the fixed items, features and labels of a ranker that `init` creates."""
    categories: list[FeatureValue] = list(range(SYNTHETIC_CATEGORY_COUNT))
    item_categories: list[FeatureValue | None] = [i % SYNTHETIC_CATEGORY_COUNT for i in range(SYNTHETIC_ITEM_COUNT)]
    age_groups: list[FeatureValue] = ["under 18", "18-24", "25-34", "35-44", "45-54", "55-64", "65+"]
    features = {
        "category": FeatureDescription(kind="item", values=categories, by_item=item_categories),
        "scene": FeatureDescription(kind="context", values=["home", "search", "detail", "cart"]),
        "age": FeatureDescription(kind="profile", values=age_groups),
        "gender": FeatureDescription(kind="profile", values=["female", "male", "other"]),
        "region": FeatureDescription(kind="profile", values=list(range(32))),
        "orders": FeatureDescription(kind="profile", edges=[1, 2, 5, 10, 20, 50]),
    }
    description = InputDescription(
        labels=["click", "cart", "purchase"], items=list(range(SYNTHETIC_ITEM_COUNT)), features=features
    )
    return description.build_tables("init")
