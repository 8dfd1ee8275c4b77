"""Saves and loads the resume state of a sharded table, with `torch.distributed.checkpoint`.

Each process writes and reads only its own rows, and the process count may differ between the two.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from genrec_deploy.core.logging import suppress_library_warnings
from genrec_deploy.training import distributed
from genrec_deploy.training.sharded_table import ShardedTable


class TableState:
    """Named tensors that each have a row for every local row of `table`."""

    def __init__(self, table: ShardedTable, tensors: Mapping[str, Tensor]) -> None:
        self.table = table
        self.tensors = tensors

    def save(self, directory: Path) -> None:
        """Write the tensors into a new directory, which every process must see."""
        self._transfer("save", {name: tensor.cpu() for name, tensor in self.tensors.items()}, directory)

    def load(self, directory: Path) -> None:
        """Overwrite the tensors with those that `save` wrote."""
        host_tensors = {name: tensor.cpu() for name, tensor in self.tensors.items()}
        self._transfer("load", host_tensors, directory)
        for name, tensor in self.tensors.items():
            tensor.copy_(host_tensors[name])

    def _transfer(self, function_name: str, host_tensors: Mapping[str, Tensor], directory: Path) -> None:
        from torch.distributed import checkpoint

        segments: dict[str, Any] = {
            f"{name}.{index}": segment
            for name, tensor in host_tensors.items()
            for index, segment in enumerate(self.table.iterate_segments(tensor))
        }
        group = distributed.get_host_group()
        try:
            with suppress_library_warnings():
                transfer = getattr(checkpoint, function_name)
                transfer(segments, checkpoint_id=directory, process_group=group, no_dist=group is None)
        except checkpoint.CheckpointException as error:  # a BaseException, which holds the error of each rank
            cause, _ = next(iter(error.failures.values()))
            raise cause.__context__ or cause from None  # torch raises RuntimeError while it handles a full disk
