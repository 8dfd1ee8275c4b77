"""Reads and writes a checkpoint's weights, which are stored as safetensors."""

from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from genrec_deploy.artifacts.manifest import Checkpoint, CheckpointManifest, write_manifest
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError

WEIGHTS_FILENAME = "weights.safetensors"
READ_WRITE_MODE_BITS = 0o666


def load_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the checkpoint's state dict, on the CPU. `open_checkpoint` has already checked the file's hash."""
    return load_file(checkpoint.directory / WEIGHTS_FILENAME)


def write_checkpoint(
    output: ArtifactWriter,
    manifest: CheckpointManifest,
    weights: Mapping[str, Tensor],
    save_tables: Callable[[Path], None],
) -> None:
    """Atomically write a checkpoint. `save_tables` receives the staged directory, and adds the family's files to it."""
    with output.stage_directory("checkpoint") as directory:
        weights_path = directory / WEIGHTS_FILENAME
        try:
            save_file({key: tensor.cpu().contiguous() for key, tensor in weights.items()}, weights_path)
        except SafetensorError as error:  # safetensors has no separate type for an I/O error, such as a full disk
            if "I/O error" not in str(error):
                raise
            _, _, reason = str(error).partition("I/O error: ")
            raise InputError(f"cannot write {output.path}: {reason}.") from None
        # safetensors makes the file readable by its owner only. The directory's mode reflects the umask.
        weights_path.chmod(directory.stat().st_mode & READ_WRITE_MODE_BITS)
        save_tables(directory)
        write_manifest(directory, manifest)
