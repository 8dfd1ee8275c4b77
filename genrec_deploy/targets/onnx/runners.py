"""The runners that call an ONNX Runtime session: one for host arrays, and one that binds device memory."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np

from genrec_deploy.core.devices import Device, get_gpu_index, record_device_time
from genrec_deploy.core.errors import MachineError
from genrec_deploy.core.graph import Signature
from genrec_deploy.targets.onnx.session import convert_gpu_errors, create_session, import_onnxruntime


class HostSession:
    """An inference session on the CPU. In a forked process, a multithreaded one is reopened on first use."""

    def __init__(self, path: Path, threads: int | None) -> None:
        """Read the ONNX file at `path`. It must not be resolved: a symbolic link's external data is beside the link."""
        self.path = path = path.absolute()
        self.threads = threads
        self.file_stat = path.stat()
        self.session = create_session(str(path), "cpu", threads)
        if threads != 1:
            _multithreaded_sessions.add(self)

    def leak_session(self) -> None:
        """Drop the session without destroying it.

        Its threads do not exist in a forked process. Running it there may wait for them forever, and its destructor
        always does.
        """
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.session))
        self.session = None

    def _reopen_session(self) -> Any:
        is_same_file = self.path.exists() and os.path.samestat(self.file_stat, self.path.stat())
        if not is_same_file:
            raise MachineError(
                f"{self.path.parent} was replaced after it was loaded, and a forked process must reopen it. "
                "Load it again."
            )
        self.session = create_session(str(self.path), "cpu", self.threads)
        return self.session

    def run(self, output_names: list[str], inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Return these outputs of the model."""
        return (self.session or self._reopen_session()).run(output_names, inputs)


@dataclass
class HostRunner:
    """Implements `Runner` for one graph of a `HostSession`. `constant_inputs` are added to every call."""

    session: HostSession
    input_names: list[str]
    output_names: list[str]
    constant_inputs: dict[str, np.ndarray] = field(default_factory=dict)

    def to_device(self, array: np.ndarray) -> np.ndarray:
        return array

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[np.ndarray]:
        named_inputs = dict(zip(self.input_names, inputs, strict=True), **self.constant_inputs)
        return self.session.run(self.output_names[:output_count], named_inputs)


_multithreaded_sessions: WeakSet[HostSession] = WeakSet()


def _leak_sessions_after_fork() -> None:
    for session in _multithreaded_sessions:
        session.leak_session()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions_after_fork)


class IoBindingRunner:
    """Implements `Runner` with a session's I/O binding, so that tables and resident outputs stay on the device.

    ONNX Runtime gives each concurrent call a separate stream.
    """

    def __init__(self, signature: Signature, session: Any, device: Device) -> None:
        self.signature = signature
        self.session = session
        self.device = device
        self.device_index = get_gpu_index() if device == "cuda" else 0
        self.onnxruntime = import_onnxruntime()

    def to_device(self, array: np.ndarray) -> Any:
        with convert_gpu_errors("store a table", "Free some of its memory."):
            return self.onnxruntime.OrtValue.ortvalue_from_numpy(array, self.device, self.device_index)

    def run(self, inputs: Sequence[Any], output_count: int | None = None) -> list[Any]:
        binding = self.session.io_binding()
        resident_names = self.signature.resident_outputs
        output_names = self.signature.outputs[:output_count]
        with convert_gpu_errors("run this batch", "Send a smaller one."):
            for name, value in zip(self.signature.inputs, inputs, strict=True):
                if isinstance(value, np.ndarray):
                    binding.bind_cpu_input(name, value)
                else:
                    binding.bind_ortvalue_input(name, value)
            for name in output_names:
                if name in resident_names:
                    binding.bind_output(name, self.device, self.device_index)
                else:
                    binding.bind_output(name, "cpu")
            with record_device_time():
                self.session.run_with_iobinding(binding)  # synchronizes its stream
        return [
            output if name in resident_names else output.numpy().copy()
            for name, output in zip(output_names, binding.get_outputs(), strict=True)
        ]
