"""This machine's hardware and library versions, and which targets work on it."""

import os
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from importlib.util import find_spec

from genrec_deploy.core import devices
from genrec_deploy.core.devices import Device
from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.schema import Json
from genrec_deploy.targets import TARGETS, list_target_distributions
from genrec_deploy.targets.onnx.target import find_package_conflict

# The distributions whose versions are reported, in addition to those that the targets declare.
BASE_DISTRIBUTIONS = (
    "genrec-deploy",
    "numpy",
    "duckdb",
    "torch",
    "triton",  # torch installs it, for its GPU kernels
    "transformers",
    "sentence-transformers",
    "scikit-learn",
)


@dataclass(frozen=True)
class TargetSupport:
    """Whether one target works on one device of this machine."""

    target: str
    device: Device
    reason: str | None  # why `build`, or else `run`, is False
    run: bool  # whether a bundle can be loaded
    build: bool  # whether a finished bundle can be exported
    defer_build: bool  # whether the target accepts --defer-build


@dataclass(frozen=True)
class MachineDiagnosis:
    """The result of `doctor`. `environment` is that of `describe_environment`."""

    environment: Json
    targets: list[TargetSupport]
    problems: list[str]  # of the installation, such as conflicting packages

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        return self.environment | {"targets": [asdict(support) for support in self.targets], "problems": self.problems}


def diagnose_machine() -> MachineDiagnosis:
    """Check every target on each of its devices."""
    targets = []
    for target in TARGETS.values():
        for device in target.precisions:
            run_error = _get_check_error(target.check_run, device)
            build_error = _get_check_error(target.check_build, device)
            targets.append(
                TargetSupport(
                    target=target.name,
                    device=device,
                    reason=build_error or run_error,
                    run=run_error is None,
                    build=build_error is None,
                    defer_build=target.supports_deferred_build,
                )
            )
    conflict = find_package_conflict()
    return MachineDiagnosis(describe_environment(), targets, [conflict] if conflict else [])


def _get_check_error(check: Callable[[Device], None], device: Device) -> str | None:
    """Return the message of the MachineError that `check` raises for `device`, or None if it passes."""
    try:
        check(device)
    except MachineError as error:
        return str(error)
    return None


def describe_environment() -> Json:
    """Return the Python version, the system, the core count, the CPU and GPU names, and the library versions."""
    device_names = devices.get_device_names() if find_spec("torch") else {"cpu": platform.processor(), "gpu": None}
    distribution_names = [*BASE_DISTRIBUTIONS, *list_target_distributions()]
    return {
        "python": platform.python_version(),
        "system": devices.get_system_name(),
        "cores": os.cpu_count(),
        **device_names,
        "libraries": {name: package.version for name in distribution_names for package in distributions(name=name)},
    }
