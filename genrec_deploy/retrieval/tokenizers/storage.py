"""The tokenizer file: a safetensors file beside a catalog, with the quantizer and every semantic ID it has assigned."""

import json
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveInt
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from genrec_deploy.artifacts.atomic import replace_file
from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.schema import StrictModel
from genrec_deploy.retrieval.data.vocabulary import MAX_CODEBOOK_SIZE, MAX_LEVELS
from genrec_deploy.retrieval.tokenizers.quantizer import ResidualQuantizer
from genrec_deploy.retrieval.tokenizers.result import Method

TOKENIZER_SUFFIX = ".tokenizer.safetensors"
CATALOG_SUFFIXES = ("", ".json", ".sem_ids")


class ItemStatus(IntEnum):
    """Whether an item is in the catalog file, and why. The tokenizer file stores these numbers."""

    WITHDRAWN = 0  # not in the catalog file. It keeps its semantic ID, in case it is restored.
    CARRIED = 1  # in the catalog file only because it was in the previous one
    IN_INPUT = 2  # in the input file that `tokenize` last read


class TokenizerConfig(StrictModel):
    """The settings in the metadata of a tokenizer file.

    Attributes:
        format: The version of the file format.
        method: The quantization method.
        widths: The embedding width, then the output width of each encoder layer.
        digits: The number of quantizer levels, without the last code that resolves collisions.
        codes: The codebook size of each level.
        text_model: The model that embeds the item text, or None if the input holds embeddings.
        probe: The text model's embedding of a fixed sentence, which identifies that model.
        fields: The text fields that the tokenizer was fitted on.
    """

    format: Literal[1] = 1
    method: Method
    widths: list[PositiveInt]
    digits: int = Field(ge=1, lt=MAX_LEVELS)
    codes: int = Field(ge=1, le=MAX_CODEBOOK_SIZE)
    text_model: str | None = None
    probe: tuple[float, ...] = ()
    fields: tuple[str, ...] = ()


def get_tokenizer_path(catalog_path: Path) -> Path:
    """Return the path of a catalog's tokenizer file. The path of a tokenizer file is returned unchanged."""
    if catalog_path.name.endswith(TOKENIZER_SUFFIX):
        return catalog_path
    return catalog_path.with_suffix(TOKENIZER_SUFFIX)


@dataclass(frozen=True)
class Tokenizer:
    """A fitted quantizer, and every item that it has assigned a semantic ID, withdrawn items included."""

    config: TokenizerConfig
    quantizer: ResidualQuantizer
    items: list[str]  # item IDs, in order of assignment
    codes: np.ndarray  # (items, levels); the last level resolves collisions
    statuses: np.ndarray  # an ItemStatus for each item

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the tokenizer file at `path`. Raise InputError if it is missing or damaged."""
        if not path.is_file():
            raise InputError(
                f"there is no {path}. --from takes a catalog that `tokenize` wrote, with its tokenizer file beside it."
            )
        try:
            with safe_open(path, "pt") as file:
                config = validate_config(TokenizerConfig, json.loads(file.metadata()["settings"]), path)
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  `file` is not a dict
            items = json.loads(state.pop("items").numpy().tobytes())
            codes = state.pop("codes").numpy()
            statuses = state.pop("statuses", torch.full((len(items),), ItemStatus.IN_INPUT)).numpy()
            quantizer = ResidualQuantizer(config.widths, config.digits, config.codes)
            quantizer.load_state_dict(state)
        except (SafetensorError, KeyError, TypeError, RuntimeError, json.JSONDecodeError, UnicodeDecodeError):
            raise InputError(f"{path} is damaged, or is not a tokenizer file. Copy it again.") from None
        return cls(config, quantizer, items, codes, statuses)

    def list_carried_items(self) -> list[str]:
        """Return the IDs of the items that are in the catalog file only because they were in the previous one."""
        return [self.items[row] for row in np.flatnonzero(self.statuses == ItemStatus.CARRIED)]

    def get_live_items(self) -> tuple[list[str], np.ndarray]:
        """Return the IDs and the codes `(items, levels)` of the items that the catalog file lists."""
        rows = np.flatnonzero(self.statuses != ItemStatus.WITHDRAWN)
        return [self.items[row] for row in rows], self.codes[rows]

    def save(self, catalog_path: Path) -> None:
        """Write the tokenizer file, and then the catalog file at `catalog_path`.

        The catalog is derived from the tokenizer, so in this order `--from` recovers from a crash between the writes.
        """
        state = dict(self.quantizer.cpu().state_dict())
        state["items"] = torch.frombuffer(bytearray(json.dumps(self.items).encode()), dtype=torch.uint8)
        state["codes"] = torch.from_numpy(self.codes)
        state["statuses"] = torch.from_numpy(self.statuses).to(torch.int8)
        live_items, live_codes = self.get_live_items()
        with replace_file(get_tokenizer_path(catalog_path)) as file:
            file.write(save(state, {"settings": self.config.model_dump_json()}))
        with replace_file(catalog_path) as file:
            codes_by_item = dict(zip(live_items, live_codes.tolist(), strict=True))
            file.write(json.dumps(codes_by_item).encode() + b"\n")


def find_tokenizer(catalog_path: Path) -> Tokenizer | None:
    """Return the tokenizer that wrote the catalog file, or None if there is no tokenizer file beside it."""
    if catalog_path.suffix.lower() not in CATALOG_SUFFIXES:
        return None
    tokenizer_path = get_tokenizer_path(catalog_path)
    return Tokenizer.load(tokenizer_path) if tokenizer_path.is_file() else None


def extends_catalog(catalog_path: Path, ancestor_path: Path) -> bool:
    """Return whether `catalog_path` has a tokenizer that starts with all the items and codes of the ancestor's."""
    tokenizer = find_tokenizer(catalog_path)
    if tokenizer is None:
        return False
    ancestor = Tokenizer.load(get_tokenizer_path(ancestor_path))
    item_count = len(ancestor.items)
    has_same_items = tokenizer.items[:item_count] == ancestor.items
    return has_same_items and np.array_equal(tokenizer.codes[:item_count], ancestor.codes)
