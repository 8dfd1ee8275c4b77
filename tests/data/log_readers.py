"""Read a log into plain values that tests can compare."""

from genrec_deploy.data.sequences import read_sequences
from genrec_deploy.data.source import DataSource

LONG_ID = "1234567890123456789"  # a float64 cannot represent it


def read_histories(path, **options):
    """Return each user's item IDs, oldest first. `options` are those of `DataSource`."""
    sequences = read_sequences(DataSource(path, **options))
    item_indices = iter(sequences.events)
    return {
        user: [sequences.items[next(item_indices)] for _ in range(length)]
        for user, length in zip(sequences.users, sequences.lengths, strict=True)
    }


def read_lengths_at_cutoff(path, cutoff_time, **options):
    return read_sequences(DataSource(path, split_at=cutoff_time, **options)).lengths_at_cutoff.tolist()
