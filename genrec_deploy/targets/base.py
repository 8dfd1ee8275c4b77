"""The interface of a target, which writes, builds and runs graphs. Importing a target imports none of its libraries."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.graph import Graph, Runner, Runners, Signature, Signatures

GPU_PRECISIONS: tuple[Precision, ...] = ("fp32", "tf32", "fp16", "bf16")
MIN_TORCH_VERSION = "2.11"


class Target(ABC):
    """A compiler and its runtime. In each method, `stem` is the path of a graph's files without their suffixes."""

    name: str  # the value of `--target`
    # The pip distributions that write or run its graphs. `doctor` and reports list their versions, and a recipe's
    # cache ignores them in every step but an export. So omit any that a checkpoint depends on, such as torch.
    distribution_names: tuple[str, ...] = ()
    precisions: Mapping[Device, tuple[Precision, ...]]  # the first device is the default
    supports_deferred_build = False  # whether `write_graph` runs on any host, and leaves the rest to `build_engine`
    captures_cuda_graphs = True  # whether its CUDA runner captures a graph for each input shape
    has_plugins = False  # whether its graphs may call this package's kernels as plugins

    @abstractmethod
    def check_build(self, device: Device) -> None:
        """Raise MachineError, with the fix, unless this host can build a finished bundle for `device`."""

    @abstractmethod
    def check_run(self, device: Device, built_for: Platform | None = None) -> None:
        """Raise MachineError, with the fix, unless this host can run a bundle that was built for `built_for`.

        It is called before any of the bundle's native code is loaded. Without `built_for`, it checks only the host.
        """

    @abstractmethod
    def write_graph(self, graph: Graph, stem: Path, device: Device, use_plugins: bool) -> None:
        """Trace `graph`, and write it in the target's file format."""

    def share_weights(self, signatures: Signatures, directory: Path, device: Device) -> None:  # noqa: B027
        """Rewrite the two graphs that `write_graph` wrote, so that they share their weights. By default they do not."""

    def build_engine(self, signature: Signature, stem: Path, precision: Precision) -> None:  # noqa: B027
        """Compile the output of `write_graph`, from the bundle's files alone. By default there is nothing to do."""

    @abstractmethod
    def get_platform(self, device: Device) -> Platform:
        """Return the platform that a bundle requires if it is built on this host."""

    @abstractmethod
    def load_runner(
        self, signature: Signature, stem: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runner:
        """Load one finished graph. `threads` is the CPU thread count, or None for the runtime's default."""

    def load_runners(
        self, signatures: Signatures, directory: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runners:
        """Load every graph of the bundle in `directory`."""
        return {
            name: self.load_runner(signature, directory / name, device, precision, threads)
            for name, signature in signatures.items()
        }

    def list_requirements(self, device: Device, built_for: Platform) -> list[str]:
        """Return the pip requirements of a serving host. Compiled code needs the exact versions that built it."""
        from packaging.version import Version  # not installed on a serving host

        requirements = {"torch": f"torch>={MIN_TORCH_VERSION}"}
        for library, version in built_for.libraries.items():
            requirements[library] = built_for.requirements.get(library, f"{library}=={Version(version).public}")
        return [*requirements.values(), *(["cuda-bindings"] if device == "cuda" else [])]

    def supports_data_dependent_shapes(self, device: Device) -> bool:
        """Return whether shapes may depend on input values. That saves work on a CPU, but stalls a GPU."""
        return device == "cpu"
