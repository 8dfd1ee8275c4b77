"""The built-in ranker presets (the TOML files in this directory) and their schema."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from genrec_deploy.artifacts.config_files import list_builtin_files, read_toml, resolve_config_path, validate_config
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.ranking.config import SortConfig
from genrec_deploy.training.config import TrainingConfig


class InputConfig(StrictModel):
    """The `[inputs]` table: how features are fitted, and how often training masks their values."""

    buckets: int = Field(32, ge=2, le=1024)  # per numeric feature, at its quantiles in the training split
    item_rates: bool = True  # add each label's rate among an item's previous impressions as a feature
    id_dropout: float = Field(0.02, ge=0, lt=1)  # the base probability of masking a value as unknown or as missing
    rarity: NonNegativeFloat = 10  # a value that occurs n times is masked with probability >= rarity / (rarity + n)


class PretrainingConfig(StrictModel):
    """The `[pretraining]` table: the next-click model that trains the item embeddings."""

    layers: PositiveInt
    negatives: PositiveInt  # the number of sampled items in each softmax
    temperature: PositiveFloat = 0.05
    training: TrainingConfig


class RankerPreset(StrictModel):
    """A ranker preset file."""

    family: Literal["ranking"]
    model: SortConfig
    inputs: InputConfig = InputConfig()
    pretraining: PretrainingConfig | None = None  # if None, the item embeddings train with the ranker
    training: TrainingConfig
    label_weights: dict[str, NonNegativeFloat] = {}  # each label's weight in the loss; the default is 1


def read_ranker_preset(name: str, max_history: int | None = None) -> RankerPreset:
    """Read the built-in preset or TOML file `name`. `max_history` overrides its `model.history`."""
    path = resolve_config_path(name, list_builtin_files("ranking/presets"), "ranker preset")
    preset = read_toml(RankerPreset, path)
    if max_history is None:
        return preset
    model = validate_config(SortConfig, preset.model.model_dump() | {"history": max_history}, "--max-history")
    return preset.model_copy(update={"model": model})
