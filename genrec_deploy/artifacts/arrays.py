"""Tables that are stored as directories of `.npy` files, and memory-mapped when they are read."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np


def save_arrays(directory: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Create `directory`, and write each array in it as NAME.npy."""
    directory.mkdir()
    for name, array in arrays.items():
        np.save(directory / f"{name}.npy", array, allow_pickle=False)


def load_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Memory-map each `.npy` file in `directory`, except hidden ones, and return the arrays by name."""
    # The mapping is copy-on-write because torch does not support read-only memory.
    # `np.asarray` drops the `np.memmap` subclass, whose indexing is slow.
    return {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in directory.glob("[!.]*.npy")}
