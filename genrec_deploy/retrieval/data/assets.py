"""The parts of a retrieval checkpoint or bundle that are not weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from genrec_deploy.data.ragged import concat_ranges
from genrec_deploy.retrieval.catalog.attributes import ItemAttributes
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.config import RetrievalConfig
from genrec_deploy.retrieval.data.tokens import Tokens
from genrec_deploy.retrieval.data.users import Users, load_users


@dataclass(frozen=True)
class RetrievalAssets:
    """A model's configuration and catalog, its user mapping if it has several user tokens, and any item attributes."""

    config: RetrievalConfig
    catalog: Catalog
    users: Users | None = None
    attributes: ItemAttributes | None = None

    @classmethod
    def load(cls, artifact_directory: Path, manifest_config: Mapping[str, Any]) -> "RetrievalAssets":
        """Validate the "config" of an artifact's manifest, and load the tables in its directory."""
        config = RetrievalConfig.model_validate(manifest_config)
        users = load_users(artifact_directory, config.vocabulary)
        return cls(config, Catalog.load(artifact_directory), users, ItemAttributes.load(artifact_directory))

    def save(self, artifact_directory: Path) -> None:
        """Write the tables. The configuration belongs in the manifest, which the caller writes."""
        self.catalog.save(artifact_directory)
        if self.users:
            self.users.save(artifact_directory)
        if self.attributes:
            self.attributes.save(artifact_directory)

    def tokenize_histories(
        self, item_rows: np.ndarray, ends: np.ndarray, lengths: np.ndarray, user_tokens: np.ndarray
    ) -> Tokens:
        """Tokenize the histories `item_rows[end - length : end]`, truncated to the newest items that the model reads.

        `item_rows` holds catalog rows. `user_tokens` holds each history's user token, counted from 0.
        """
        vocabulary = self.config.vocabulary
        lengths = np.minimum(lengths, vocabulary.history)
        codes = self.catalog.codes.take(item_rows[concat_ranges(ends - lengths, lengths)], 0)
        return Tokens.from_codes(vocabulary, codes, lengths, user_tokens)
