"""The training, validation and test splits of an interaction log.

A log is split either by leaving out each user's last items, or at a cutoff time. docs/data.md describes both.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mmh3
import numpy as np

from genrec_deploy.core.errors import InputError, UnknownItemsError, format_value
from genrec_deploy.core.family import Split
from genrec_deploy.core.logging import log_info
from genrec_deploy.data.ragged import concat_ranges, find_run_starts, make_length_batches, sample_indices
from genrec_deploy.data.sequences import Sequences, read_sequences
from genrec_deploy.data.source import DataSource
from genrec_deploy.retrieval.catalog.tables import Catalog
from genrec_deploy.retrieval.config import DEFAULT_K
from genrec_deploy.retrieval.data.assets import RetrievalAssets
from genrec_deploy.retrieval.data.tokens import Tokens

LEAVE_LAST_OUT = "last"  # the value of --split-at that selects the split without a cutoff time
TARGET_OFFSETS = {"test": 1, "validation": 2}  # without a cutoff, the target's position from the end of a sequence
SPLIT_SEED = 1  # not 0, which is the seed of hashed user tokens
MAX_VALIDATION_USERS = 30_000  # during training and distillation


@dataclass(frozen=True)
class ItemSequences:
    """One sequence of catalog rows per user, without the items that the catalog lacks."""

    rows: np.ndarray  # (events,), grouped by user and oldest first
    lengths: np.ndarray  # (users,)

    @classmethod
    def from_mask(cls, rows: np.ndarray, lengths: np.ndarray, keep_mask: np.ndarray) -> "ItemSequences":
        """Select the events in `keep_mask` from the concatenated sequences `rows`, whose lengths are `lengths`."""
        kept_ends = np.flatnonzero(keep_mask).searchsorted(lengths.cumsum())
        return cls(rows[keep_mask].astype(np.int32), np.diff(kept_ends, prepend=0))


@dataclass(frozen=True)
class EncodedSplit:
    """The histories and targets of a `HeldOutSet`, and the training split, as catalog rows."""

    training: ItemSequences  # of all users of the log, whether or not they are evaluated
    histories: ItemSequences
    target_rows: np.ndarray  # -1 for an item that the catalog lacks
    popular_rows: np.ndarray  # all live items, most frequent in the training split first
    catalog_size: int


@dataclass(frozen=True)
class HeldOutSet:
    """One request for each user of a split, with the item that the user interacted with next."""

    split: Split
    requests: list[dict[str, Any]]
    targets: list[str]
    popular_items: list[str]  # the most frequent live items of the training split, most frequent first
    unknown_fraction: float  # the fraction of the log's events whose item is not in the catalog
    split_at: str | None
    empty_history_count: int  # the number of requests whose history has no item that is in the catalog
    encoded: EncodedSplit | None = None  # if set, the metrics include co-visitation and the results by history length


@dataclass(frozen=True)
class Samples:
    """Next-item samples. A sample's history is `items[end - history_length : end]`, and its target is `items[end]`.

    The `batch` argument of each method holds sample indices.
    """

    assets: RetrievalAssets
    items: np.ndarray  # the catalog rows of all users' events, concatenated
    ends: np.ndarray
    history_lengths: np.ndarray
    users: np.ndarray  # each sample's user token, counted from 0

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def cache_key_parts(self) -> tuple[object, ...]:
        """The arrays that determine a model's inputs and targets."""
        return self.assets.catalog.codes, self.items, self.ends, self.history_lengths, self.users

    def build_tokens(self, batch: np.ndarray) -> Tokens:
        """Tokenize the histories of the samples in `batch`."""
        return self.assets.tokenize_histories(
            self.items, self.ends[batch], self.history_lengths[batch], self.users[batch]
        )

    def count_end_codes(self) -> np.ndarray:
        """Return the number of items in each sample's history whose last code is `Vocabulary.end_code`."""
        end_code = self.assets.config.vocabulary.end_code
        if end_code is None:
            return np.zeros_like(self.history_lengths)
        cumulative_counts = np.pad((self.assets.catalog.codes[self.items, -1] == end_code).cumsum(), (1, 0))
        return cumulative_counts[self.ends] - cumulative_counts[self.ends - self.history_lengths]

    def get_target_codes(self, batch: np.ndarray) -> np.ndarray:
        """Return the semantic IDs (batch, levels) of the targets."""
        target_rows = self.items[self.ends[batch]]
        return self.assets.catalog.codes[target_rows].astype(np.int64)

    def make_batches(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Return all sample indices as shuffled batches, each with histories of similar length."""
        return make_length_batches(self.history_lengths, batch_size, rng)


def find_catalog_rows(catalog: Catalog, sequences: Sequences, source: DataSource) -> np.ndarray:
    """Return the catalog row of each event's item, or -1 for an item that the catalog lacks.

    The number of such events is logged. `source` is used only in messages.

    Raises:
        UnknownItemsError: Over half of the events have such items.
    """
    rows = catalog.ids.find_rows(sequences.items)[sequences.events]
    unknown_count = int((rows < 0).sum())
    if not unknown_count:
        return rows

    unknown_example = format_value(sequences.items[sequences.events[rows.argmin()]])
    summary = f"{source.path}: {unknown_count:,} of {len(rows):,} events have items that the catalog lacks"
    if unknown_count > len(rows) / 2:
        catalog_example = format_value(catalog.ids.get_ids(np.arange(1))[0])
        hint = f"such as {unknown_example}; it has IDs like {catalog_example}. Use the same IDs in both."
        raise UnknownItemsError(summary, hint)
    log_info(f"{summary}, such as {unknown_example}. Histories skip them, and a held-out one counts as a miss.")
    return rows


def _assign_to_test(user_ids: list[str]) -> np.ndarray:
    """Return True for about half of the users, by a hash of the ID, so that no log or cutoff changes a user's split."""
    hashes = (mmh3.hash(user_id.encode(errors="surrogatepass"), SPLIT_SEED) for user_id in user_ids)
    return np.array([user_hash % 2 == 1 for user_hash in hashes], bool)


def _sort_by_popularity(catalog: Catalog, event_rows: np.ndarray) -> np.ndarray:
    """Return the rows of the live items, in descending order of their counts in `event_rows`."""
    event_counts = np.bincount(event_rows, minlength=len(catalog))
    ranked_rows = np.argsort(-event_counts, kind="stable")
    return ranked_rows[catalog.live[ranked_rows]]


@dataclass(frozen=True)
class InteractionLog:
    """A log whose items have been looked up in a model's catalog."""

    source: DataSource
    sequences: Sequences
    assets: RetrievalAssets
    catalog_rows: np.ndarray  # for each event; -1 for an item that the catalog lacks

    @classmethod
    def read(cls, source: DataSource, assets: RetrievalAssets) -> "InteractionLog":
        """Read the log of `source`.

        The cutoff time defaults to the model's own, because a model that was trained up to a cutoff may have been
        trained on its users' last items.
        """
        split_at = source.split_at or assets.config.split_at
        source = replace(source, split_at=None if split_at == LEAVE_LAST_OUT else split_at)
        sequences = read_sequences(source)
        return cls(source, sequences, assets, find_catalog_rows(assets.catalog, sequences, source))

    @property
    def split_at(self) -> str | None:
        """The cutoff time, or None if each user's last items are held out."""
        return self.source.split_at

    @property
    def has_validation_split(self) -> bool:
        """Whether any user has a validation target."""
        user_indices, _ = self._find_targets("validation")
        return bool(user_indices.size)

    def build_held_out_set(self, split: Split, max_users: int | None = None, encode: bool = False) -> HeldOutSet:
        """Return the requests and targets of `split`, without the users whose target is withdrawn.

        If over `max_users` users remain, return a seeded sample of them. `encode` sets `HeldOutSet.encoded`.

        Raises:
            InputError: No user remains.
        """
        sequences = self.sequences
        user_indices, history_lengths = self._select_held_out_users(split)
        user_indices = sample_indices(user_indices, max_users)

        # Gather each selected user's history, followed by the target.
        lengths = history_lengths[user_indices] + 1
        ends = lengths.cumsum()
        event_indices = concat_ranges(self._sequence_starts[user_indices], lengths)
        item_ids = [sequences.items[item_index] for item_index in sequences.events[event_indices].tolist()]
        requests = []
        targets = []
        for user_index, end, length in zip(user_indices.tolist(), ends.tolist(), lengths.tolist(), strict=True):
            requests.append({"history": item_ids[end - length : end - 1], "user": sequences.users[user_index]})
            targets.append(item_ids[end - 1])

        event_rows = self.catalog_rows[event_indices]
        is_known = event_rows >= 0
        is_known[ends - 1] = False  # the target is not part of the history
        histories = ItemSequences.from_mask(event_rows, lengths, is_known)

        catalog = self.assets.catalog
        is_training_event = (self._held_out_offsets < 0) & (self.catalog_rows >= 0)
        popular_rows = _sort_by_popularity(catalog, self.catalog_rows[is_training_event])
        encoded = None
        if encode:
            training = ItemSequences.from_mask(self.catalog_rows, sequences.lengths, is_training_event)
            encoded = EncodedSplit(training, histories, event_rows[ends - 1], popular_rows, len(catalog))
        return HeldOutSet(
            split=split,
            requests=requests,
            targets=targets,
            # DEFAULT_K items remain after excluding those of any history.
            popular_items=catalog.ids.get_ids(popular_rows[: DEFAULT_K + lengths.max()]),
            unknown_fraction=float((self.catalog_rows < 0).mean()),
            split_at=self.split_at,
            empty_history_count=int((histories.lengths == 0).sum()),
            encoded=encoded,
        )

    def build_samples(self) -> tuple[Samples, Samples | None]:
        """Return the training samples, and the validation samples that select the best epoch.

        Neither contains a test target or an event after the cutoff time. With a cutoff time, the second is None.

        Raises:
            InputError: No user has enough items that are in the catalog.
        """
        sequences = self.sequences
        assets = self.assets
        max_offset = -1 if self.split_at else 0  # without a cutoff, offset 0 is the validation target
        is_usable = (self.catalog_rows >= 0) & (self._held_out_offsets <= max_offset)

        # Each usable event is a possible target, and its history is the user's preceding usable events.
        item_rows = self.catalog_rows[is_usable]
        offsets = self._held_out_offsets[is_usable]
        user_indices = np.arange(len(sequences.users)).repeat(sequences.lengths)[is_usable]
        preceding_counts = np.arange(len(item_rows)) - find_run_starts([user_indices])
        history_lengths = np.minimum(preceding_counts, assets.config.vocabulary.history)
        if assets.users:
            tokens_by_user, is_known_user = assets.users.find_tokens(sequences.users)
            if unknown_count := int((~is_known_user).sum()):
                log_info(f"{unknown_count:,} of {len(is_known_user):,} users have no user token, so they get the first")
            user_tokens = tokens_by_user[user_indices]
        else:
            user_tokens = np.zeros_like(user_indices)

        training_targets = np.flatnonzero((offsets < 0) & (history_lengths > 0))
        validation_targets = np.flatnonzero(offsets == 0)
        if self.split_at and not training_targets.size:
            raise InputError(f"{self.source.path} has no user with 2 known items up to {self.split_at}.")
        if not self.split_at and not (training_targets.size and validation_targets.size):
            raise InputError(
                f"{self.source.path} has no user with 4 known items: 2 for training, 1 for validation, 1 for testing."
            )

        def select_samples(targets: np.ndarray) -> Samples:
            return Samples(assets, item_rows, targets, history_lengths[targets], user_tokens[targets])

        validation_targets = sample_indices(validation_targets, MAX_VALIDATION_USERS)
        validation_samples = select_samples(validation_targets) if validation_targets.size else None
        return select_samples(training_targets), validation_samples

    @cached_property
    def _sequence_starts(self) -> np.ndarray:
        """The index of each user's first event."""
        return self.sequences.lengths.cumsum() - self.sequences.lengths

    @cached_property
    def _held_out_offsets(self) -> np.ndarray:
        """Each event's position relative to its user's first held-out event. Training events are negative."""
        training_lengths = self._count_events_before_target("validation")
        return concat_ranges(-training_lengths, self.sequences.lengths)

    def _count_events_before_target(self, split: Split) -> np.ndarray:
        """Return the position of each user's target, which is out of range for a user who has none."""
        if self.sequences.lengths_at_cutoff is None:
            return self.sequences.lengths - TARGET_OFFSETS[split]
        return self.sequences.lengths_at_cutoff

    def _find_targets(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the users who have a target in `split`, and the history lengths of all users."""
        sequences = self.sequences
        history_lengths = self._count_events_before_target(split)
        user_indices = np.flatnonzero((history_lengths >= 0) & (history_lengths < sequences.lengths))
        if sequences.lengths_at_cutoff is not None:
            is_test_user = _assign_to_test([sequences.users[user_index] for user_index in user_indices])
            user_indices = user_indices[is_test_user if split == "test" else ~is_test_user]
        return user_indices, history_lengths

    def _select_held_out_users(self, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `_find_targets` without the users whose target is withdrawn. Raise if none remains."""
        user_indices, history_lengths = self._find_targets(split)
        if not user_indices.size:
            if self.split_at:
                required_user = f"{split} user with an event after {self.split_at}"
            else:
                required_user = f"user with {TARGET_OFFSETS[split]} items"
            raise InputError(f"{self.source.path} has no {required_user}, so the {split} split is empty.")

        target_rows = self.catalog_rows[(self._sequence_starts + history_lengths)[user_indices]]
        # A target that the catalog lacks stays, and counts as a miss.
        user_indices = user_indices[(target_rows < 0) | self.assets.catalog.live[target_rows]]
        if not user_indices.size:
            raise InputError(f"{self.source.path}: every held-out item is withdrawn. Give a newer log.")
        return user_indices, history_lengths
