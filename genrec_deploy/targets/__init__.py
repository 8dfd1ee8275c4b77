"""The registry of compilation targets. To add one, subclass `Target` and list an instance in `TARGETS`."""

from genrec_deploy.core.errors import InputError, suggest_choices
from genrec_deploy.targets.aoti import AotiTarget
from genrec_deploy.targets.base import Target
from genrec_deploy.targets.onnx.target import OnnxTarget
from genrec_deploy.targets.tensorrt.rtx import TensorRTRtxTarget
from genrec_deploy.targets.tensorrt.target import TensorRTTarget

TARGETS = {target.name: target for target in (AotiTarget(), OnnxTarget(), TensorRTTarget(), TensorRTRtxTarget())}


def get_target(name: str) -> Target:
    """Return the target that `--target` calls `name`. Raise InputError if there is none."""
    if name not in TARGETS:
        raise InputError(f'unknown target "{name}". {suggest_choices(name, TARGETS)}')
    return TARGETS[name]


def list_target_distributions() -> list[str]:
    """Return the `distribution_names` of all targets, without duplicates."""
    return list(dict.fromkeys(name for target in TARGETS.values() for name in target.distribution_names))
