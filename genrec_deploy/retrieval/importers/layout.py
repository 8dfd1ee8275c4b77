"""The schema of a layout file, such as layouts/*.toml, which says what each token of an external T5 means."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, RootModel, model_validator

from genrec_deploy.artifacts.config_files import list_builtin_files, read_toml, resolve_config_path, validate_config
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.retrieval.config import FeedForwardKind
from genrec_deploy.retrieval.data.vocabulary import MAX_HISTORY


class Layout(StrictModel):
    """The conventions of the code that trained a T5. docs/importing.md also describes each key.

    Attributes:
        prefix: What precedes the key names of transformers in the state dict.
        input: The parts of the encoder's input, in order.
        first_code: The token of the first level's code 0. The codebooks follow one another.
        code_names: The pattern of the code tokens' names, if a tokenizer numbers them.
        first_user: The first user token. By default it follows the codes.
        users: Whether a user's token comes from the `--users` file, or from a hash of the ID.
        user_tokens: The number of user tokens. By default it is 1, or all the tokens that remain.
        last_tokens: The number of tokens after the codes and the users. If set, the vocabulary size is checked.
        pad: The padding token. This, `start` and `end` count from the end of the vocabulary if they are negative.
        start: The decoder's first token.
        end: The last token of the encoder's input.
        tied: Whether the output matrix is the embedding, scaled by `width ** -0.5`.
        history: The maximum number of history items.
        first_item: The item ID of a .npy catalog's first row.
        feed_forward: The feed-forward activation. By default it is "relu", or "gated-gelu" if the weights have gates.
        max_distance: The maximum distance of the relative position buckets.
        epsilon: The epsilon of the layer norms.
    """

    prefix: str = ""
    input: tuple[Literal["user", "codes", "end"], ...]
    first_code: NonNegativeInt
    code_names: str | None = None
    first_user: NonNegativeInt | None = None
    users: Literal["numbered", "murmur3"] = "numbered"
    user_tokens: PositiveInt | None = None
    last_tokens: NonNegativeInt | None = None
    pad: int = 0
    start: int = 0
    end: int | None = None
    tied: bool = True
    history: int = Field(20, ge=1, le=MAX_HISTORY)
    first_item: int | None = None
    feed_forward: FeedForwardKind | None = None
    max_distance: PositiveInt = 128
    epsilon: PositiveFloat = 1e-6

    @model_validator(mode="after")
    def _validate_input_parts(self) -> Self:
        parts = self.input
        if "codes" not in parts or len(set(parts)) < len(parts) or "end" in parts[:-1]:
            raise ValueError('input needs "codes" once, and may have "user" once, and "end" last')
        if ("end" in parts) != (self.end is not None):
            raise ValueError('the key `end` must be set if and only if input has "end"')
        if "user" not in parts and self.model_fields_set & {"first_user", "users", "user_tokens"}:
            raise ValueError('first_user, users and user_tokens require "user" in input')
        return self


class LevelHeadLayout(StrictModel):
    """The settings that the weights of a T5 with one output head for each level do not reveal.

    `architecture` selects the state dict's key names. The other attributes are those of `Layout`.
    """

    architecture: Literal["grid", "rqvae-recommender"]
    history: int = Field(20, ge=1, le=MAX_HISTORY)
    first_item: int | None = None
    feed_forward: FeedForwardKind | None = None
    max_distance: PositiveInt = 128
    epsilon: PositiveFloat = 1e-6


def list_builtin_layouts() -> dict[str, Path]:
    """Return the built-in layout files, by name."""
    return list_builtin_files("retrieval/importers/layouts")


def read_layout(name: str) -> Layout | LevelHeadLayout:
    """Return the layout for `name`, which is a built-in name or a TOML file's path."""
    path = resolve_config_path(name, list_builtin_layouts(), "layout")
    values = read_toml(RootModel[dict[str, Any]], path).root
    if "architecture" in values:
        return validate_config(LevelHeadLayout, values, path)
    return validate_config(Layout, values, path)
