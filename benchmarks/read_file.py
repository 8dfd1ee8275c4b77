"""Read one input file: `python read_file.py KIND PATH EXPECTED_COUNT`, where KIND is a key of `READERS`.

The `formats` section measures this process's time and peak memory, so each function imports only its own reader.
"""

import sys
from pathlib import Path

from genrec_deploy.data.source import DataSource


def count_log_events(path: Path) -> int:
    """Read a retrieval log, and return its number of events."""
    from genrec_deploy.data.sequences import read_sequences

    return len(read_sequences(DataSource(path)).events)


def count_catalog_items(path: Path) -> int:
    """Read a catalog of semantic IDs, and return its number of items."""
    from genrec_deploy.retrieval.catalog.reader import read_catalog

    return len(read_catalog(path, first_item=0).codes)


def count_embeddings(path: Path) -> int:
    """Read the input of `tokenize`, and return its number of items."""
    from genrec_deploy.retrieval.tokenizers.items import read_items

    return len(read_items(DataSource(path), [], None, None).ids)


READERS = {"log": count_log_events, "catalog": count_catalog_items, "embeddings": count_embeddings}

if __name__ == "__main__":
    kind, path, expected_count = sys.argv[1:]
    count = READERS[kind](Path(path))
    if count != int(expected_count):
        sys.exit(f"{path}: read {count:,} records, expected {int(expected_count):,}.")
