"""A frozen model's outputs for every training sample, computed once and cached in fp16.

The cache is a memory-mapped file, so the operating system keeps as much of it in memory as fits.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.core.errors import GateError, InputError
from genrec_deploy.core.logging import log_info, track_progress
from genrec_deploy.retrieval.data.splits import Samples
from genrec_deploy.retrieval.inference.eager import to_padded_tensors
from genrec_deploy.retrieval.modeling.base import EncoderStates
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp

REFERENCE_WIDTH = 128
REFERENCE_BATCH_SIZES = {"cpu": 128, "cuda": 512}  # at REFERENCE_WIDTH; a wider model gets a smaller batch
MIN_BATCH_SIZE = 8

# (tokens, valid mask, target codes) -> the encoder states, and each level's log-probabilities or an empty list
TargetFunction = Callable[[Tensor, Tensor, Tensor], tuple[EncoderStates, list[Tensor]]]


@dataclass(frozen=True)
class TeacherCache:
    """Tensor views of a cache file.

    Attributes:
        states: `(total states, width)`. The encoder states that the student reads, concatenated over the samples.
        lengths: `(samples,)`. Each sample's number of states.
        starts: `(samples,)`. Each sample's first row in `states`.
        log_probs: `(samples, logits)`. The log-probabilities of each level's codebook, concatenated.
        device: Where `read_states` puts its results. The cache itself stays on the host.
    """

    states: Tensor
    lengths: Tensor
    starts: Tensor
    log_probs: Tensor
    device: devices.Device

    def get_state_rows(self, batch: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each position's row in `states`, and a mask that is False for padding. Both are `(batch, tokens)`."""
        lengths = self.lengths[batch, None]
        positions = torch.arange(int(lengths.max()))
        valid_mask = positions < lengths
        return self.starts[batch, None] + positions * valid_mask, valid_mask

    def read_states(self, batch: np.ndarray) -> EncoderStates:
        """Return the padded fp32 states of the samples in `batch`, `(batch, tokens, width)`, and their mask."""
        rows, valid_mask = self.get_state_rows(batch)
        return F.embedding(rows, self.states).to(self.device).float(), valid_mask.to(self.device)


def load_or_compute_cache(
    path: Path,
    compute_targets: TargetFunction,
    student: SidMlp | None,
    samples: Samples,
    logit_count: int,
    device: devices.Device,
) -> TeacherCache:
    """Map the cache file at `path`, after computing it if it is missing or has the wrong size.

    Args:
        path: Its name must identify the model and the samples. The file appears only when it is complete.
        student: Determines the number of states per sample. With None, the cache has no states.
        logit_count: The number of log-probabilities per sample: the sum of the codebook sizes, or 0 for none.

    Raises:
        InputError: If the disk has too little free space.
        GateError: If a state is not finite in fp16.
    """
    lengths = torch.zeros(len(samples), dtype=torch.long)
    if student:
        lengths = torch.from_numpy(student.count_states(samples.history_lengths) - samples.count_end_codes())
    starts = lengths.cumsum(0) - lengths
    width = samples.assets.config.width
    section_sizes = [int(lengths.sum()) * width, len(samples) * logit_count]
    byte_count = np.dtype(np.float16).itemsize * sum(section_sizes)

    def view_as_cache(buffer: np.ndarray) -> TeacherCache:
        states, log_probs = torch.from_numpy(buffer).split(section_sizes)
        return TeacherCache(states.view(-1, width), lengths, starts, log_probs.view(len(samples), logit_count), device)

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):  # one process computes the cache while those that share its disk wait
        if path.exists() and path.stat().st_size == byte_count:
            log_info(f"using the cached outputs for {len(samples):,} samples")
        else:
            log_info(f"caching the outputs for {len(samples):,} samples: {byte_count / 1e6:,.0f} MB on disk")
            partial_path = path.with_suffix(".partial")
            _create_cache_file(partial_path, byte_count)
            buffer = np.memmap(partial_path, np.float16, "r+")
            batch_size = max(MIN_BATCH_SIZE, REFERENCE_BATCH_SIZES[device] * REFERENCE_WIDTH // width)
            _fill_cache(view_as_cache(buffer), compute_targets, samples, batch_size)
            buffer.flush()
            del buffer
            partial_path.replace(path)
    return view_as_cache(np.memmap(path, np.float16, "c"))  # copy-on-write, because torch requires writable memory


def _create_cache_file(path: Path, byte_count: int) -> None:
    """Create the file if the disk has space for it. On a full disk, writing to a memory map would raise SIGBUS."""
    path.unlink(missing_ok=True)
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < byte_count:
        raise InputError(
            f"the cached outputs need {byte_count / 1e6:,.0f} MB, but {path.parent} has {free_bytes / 1e6:,.0f} MB "
            "free. Use a larger disk: the teacher's outputs go to --cache if you pass it, and all others beside -o."
        )
    path.touch(0o600)
    os.truncate(path, byte_count)


@torch.no_grad()
def _fill_cache(cache: TeacherCache, compute_targets: TargetFunction, samples: Samples, batch_size: int) -> None:
    device = cache.device
    for batch in track_progress(samples.make_batches(batch_size, np.random.default_rng(0)), "caching"):
        with devices.autocast(device, devices.get_training_precision(device)):
            codes = torch.from_numpy(samples.get_target_codes(batch)).to(device)
            tokens, token_mask = to_padded_tensors(samples.build_tokens(batch), device)
            (padded_states, state_mask), level_log_probs = compute_targets(tokens, token_mask, codes)
        if len(cache.states):
            states = padded_states[state_mask].half()
            if not states.isfinite().all():
                raise GateError("the teacher's states are NaN or overflow fp16. Check the teacher's weights.")
            rows, row_mask = cache.get_state_rows(batch)
            cache.states[rows[row_mask]] = states.cpu()
        if level_log_probs:
            cache.log_probs[batch] = torch.cat(level_log_probs, 1).half().cpu()
