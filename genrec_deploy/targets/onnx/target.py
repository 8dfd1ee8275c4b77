"""The ONNX Runtime target. Loading and running its bundles does not import torch."""

from importlib.metadata import distributions
from pathlib import Path

from genrec_deploy.artifacts.manifest import Platform
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.graph import Graph, Runner, Runners, Signature, Signatures
from genrec_deploy.targets.base import GPU_PRECISIONS, Target
from genrec_deploy.targets.onnx import branches
from genrec_deploy.targets.onnx.runners import HostRunner, HostSession, IoBindingRunner
from genrec_deploy.targets.onnx.session import MIN_CUDA_VERSION, create_session, import_onnxruntime

# 1.24.1 rejects external data behind a symbolic link, as in the Hugging Face cache.
MIN_ONNXRUNTIME_VERSION = "1.24.3"
# A merged model makes each call a few percent slower, which a second copy of smaller weights does not justify.
MIN_MERGED_WEIGHT_BYTES = 32_000_000


def find_package_conflict() -> str | None:
    """Return a message if both of ONNX Runtime's distributions are installed, and otherwise None."""
    if all(any(distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
        return (
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files. "
            "Uninstall both, then install one."
        )
    return None


class OnnxTarget(Target):
    """Writes each graph as an ONNX file, which ONNX Runtime's CPU or CUDA provider runs on any host."""

    name = "onnx"
    distribution_names = ("onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu")
    precisions = {"cpu": ("fp32", "fp16", "int8"), "cuda": GPU_PRECISIONS}
    captures_cuda_graphs = False

    def check_build(self, device: Device) -> None:
        import_onnxruntime()

    def check_run(self, device: Device, built_for: Platform | None = None) -> None:
        if device == "cuda":
            create_session(_serialize_identity_model(), device, threads=1)  # raises if the CUDA provider is unusable
        import_onnxruntime()

    def get_platform(self, device: Device) -> Platform:
        return Platform(libraries={"onnxruntime": import_onnxruntime().__version__})

    def list_requirements(self, device: Device, built_for: Platform) -> list[str]:
        if device == "cpu":
            return [f"onnxruntime>={MIN_ONNXRUNTIME_VERSION}"]
        return ["onnx>=1.18", f"onnxruntime-gpu[cuda,cudnn]>={'.'.join(map(str, MIN_CUDA_VERSION))}"]

    def write_graph(self, graph: Graph, stem: Path, device: Device, use_plugins: bool) -> None:
        from genrec_deploy.targets.onnx.writer import write_onnx

        write_onnx(graph, stem, "cpu" if device == "cpu" else "static")

    def share_weights(self, signatures: Signatures, directory: Path, device: Device) -> None:
        from genrec_deploy.targets.onnx.shared_weights import share_data_file, write_merged_model

        share_data_file(directory, signatures)
        weight_bytes = sum(path.stat().st_size for path in directory.glob("*.onnx.data"))
        if device == "cpu" and weight_bytes >= MIN_MERGED_WEIGHT_BYTES:
            write_merged_model(directory, signatures)

    def load_runners(
        self, signatures: Signatures, directory: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runners:
        merged_path = branches.get_merged_path(directory, signatures)
        if len(signatures) == 1 or not merged_path.exists():
            return super().load_runners(signatures, directory, device, precision, threads)
        session = HostSession(merged_path, threads)
        return {
            name: HostRunner(
                session,
                branches.list_input_names(signatures, name),
                branches.list_output_names(signatures, name),
                branches.build_constant_inputs(signatures, name),
            )
            for name in signatures
        }

    def load_runner(
        self, signature: Signature, stem: Path, device: Device, precision: Precision, threads: int | None
    ) -> Runner:
        if device == "cpu":
            host_session = HostSession(Path(f"{stem}.onnx"), threads)
            return HostRunner(host_session, list(signature.inputs), list(signature.outputs))
        session = create_session(f"{stem}.onnx", device, threads, use_tf32=precision == "tf32")
        return IoBindingRunner(signature, session, device)


def _serialize_identity_model() -> bytes:
    """Return a model with no nodes, whose one input is also its output."""
    from onnx import TensorProto, helper

    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph = helper.make_graph([], "probe", [value], [value])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString()
