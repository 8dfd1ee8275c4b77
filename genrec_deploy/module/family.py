"""The module family's implementation of the protocols in `core.family`. Importing it does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.manifest import Bundle, Checkpoint
from genrec_deploy.core.devices import Device, Precision
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import CatalogSource, Family, UnsupportedProtocol
from genrec_deploy.core.graph import Graph
from genrec_deploy.core.parity_plan import ParityPlan
from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block, TextTable
from genrec_deploy.data.source import DataSource
from genrec_deploy.module.config import FAMILY_NAME, GRAPH_NAME, ModuleConfig, ModuleLimits
from genrec_deploy.module.evaluation import comparison, golden_outputs, request_generation
from genrec_deploy.module.inference.predictor import CompiledModule, ModulePredictor
from genrec_deploy.module.inference.requests import format_shape

if TYPE_CHECKING:
    from genrec_deploy.module.inference.eager import EagerModule


class ModuleServing:
    """Implements `ServingProtocol`."""

    tolerances = comparison.TOLERANCES
    load_compiled_model = CompiledModule
    check_golden_outputs = staticmethod(golden_outputs.check_golden_outputs)
    build_warmup_request = staticmethod(golden_outputs.build_warmup_request)

    def resolve_limits(self, overrides: Mapping[str, Any]) -> Json:
        return validate_config(ModuleLimits, overrides, "a module's serving limits").model_dump()

    def load_eager_model(
        self,
        checkpoint: Checkpoint,
        limits: Json,
        device: Device,
        precision: Precision,
        threads: int | None,
        bundle: Bundle | None = None,
    ) -> EagerModule:
        from genrec_deploy.module.factory import FactoryCheckpoint, adopt_bundle_bounds
        from genrec_deploy.module.inference.eager import EagerModule

        if not isinstance(checkpoint, FactoryCheckpoint):
            raise InputError(f"{checkpoint.path} is not a factory, and the module family stores no checkpoints.")
        config = ModuleConfig.model_validate(checkpoint.manifest.config)
        if bundle:
            config = adopt_bundle_bounds(config, ModuleConfig.model_validate(bundle.manifest.config), checkpoint.path)
        return EagerModule(checkpoint.module, config, checkpoint.examples, device, precision, threads)

    def get_predict_options(self, model: ModulePredictor) -> Json:
        return {}

    def describe_artifact(self, artifact: Checkpoint | Bundle) -> Json:
        config = ModuleConfig.model_validate(artifact.manifest.config)
        return {"config": {}, **config.model_dump(exclude={"weights"})}

    def tabulate_description(self, description: Json) -> list[Block]:
        config = ModuleConfig.model_validate({key: description[key] for key in ("inputs", "axes", "outputs")})
        input_rows = [
            [name, spec.dtype, format_shape(spec.shape), f"{spec.least} to {spec.most}" if spec.is_integer else "any"]
            for name, spec in config.inputs.items()
        ]
        axis_rows = [[name, f"{axis.least} to {axis.most}"] for name, axis in config.axes.items()]
        output_rows = [
            [name, spec.dtype, spec.rank, f"{spec.scale:g}" if spec.is_float else "-"]
            for name, spec in config.outputs.items()
        ]
        tables = [
            TextTable(["input", "dtype", "shape", "values"], input_rows, text_column_count=4),
            TextTable(["axis", "sizes"], axis_rows, text_column_count=2),
            TextTable(["output", "dtype", "dimensions", "scale"], output_rows, text_column_count=2),
        ]
        return [table for table in tables if table.rows]


class ModuleExport:
    """Implements `ExportProtocol`. The graph holds all of the weights, so a bundle has no tables."""

    build_golden_outputs = staticmethod(golden_outputs.build_golden_outputs)

    def build_graphs(self, eager: EagerModule, precision: Precision, data_dependent: bool) -> dict[str, Graph]:
        from genrec_deploy.module.export.graph import build_graph

        return {GRAPH_NAME: build_graph(eager, precision, data_dependent)}

    def save_tables(self, eager: EagerModule, bundle_directory: Path) -> None:
        pass

    def save_embeddings(self, eager: EagerModule, bundle_directory: Path) -> None:
        pass

    def update_catalog(self, eager: EagerModule, source: CatalogSource, origin: Json) -> NoReturn:
        raise InputError("a module has no catalog. To change its items, update the module and export it again.")

    def update_attributes(self, eager: EagerModule, source: DataSource) -> NoReturn:
        raise InputError("a module has no catalog, so its items have no attributes.")


class ModuleVerification:
    """Implements `VerificationProtocol`."""

    default_batch_sizes = (1,)  # each request is its own graph call, so a larger batch only repeats that measurement
    generate_requests = staticmethod(request_generation.generate_requests)
    generate_shared_requests = staticmethod(request_generation.generate_shared_requests)
    predict_case = staticmethod(comparison.predict_case)
    compare_responses = staticmethod(comparison.compare_responses)
    compare_case = staticmethod(comparison.compare_case)
    get_intermediate_outputs = staticmethod(comparison.get_intermediate_outputs)
    diff_tables = staticmethod(comparison.diff_weights)

    def get_config(self, model: ModulePredictor) -> Json:
        return model.config.model_dump()

    def plan_parity(self, model: ModulePredictor, eager: EagerModule) -> ParityPlan:
        from genrec_deploy.module.evaluation.parity_cases import plan_parity

        return plan_parity(eager)


class ModuleFactory:
    """Implements `FactoryProtocol`, for the names `package.module:function` and `path/file.py:function`."""

    def open_factory(self, name: Path) -> Checkpoint | None:
        module_name, _, function_name = str(name).rpartition(":")
        if not _is_dotted_name(function_name) or not (module_name.endswith(".py") or _is_dotted_name(module_name)):
            return None
        from genrec_deploy.module.factory import open_factory

        return open_factory(name, module_name, function_name)


def _is_dotted_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


_NO_EVALUATION: Any = UnsupportedProtocol(
    "a module has no quality metrics, because only your code knows what its arrays mean. Run verify without --data, "
    "and measure quality in your own code with genrec_deploy.load(BUNDLE).predict."
)
_NO_CHECKPOINTS: Any = UnsupportedProtocol(
    "a module is trained and loaded by your own code. Pass its factory to export, as MODULE:FUNCTION."
)

MODULE: Family[Any, EagerModule, Any] = Family(
    name=FAMILY_NAME,
    serving=ModuleServing(),
    export=ModuleExport(),
    verification=ModuleVerification(),
    evaluation=_NO_EVALUATION,
    training=_NO_CHECKPOINTS,
    importing=_NO_CHECKPOINTS,
    factory=ModuleFactory(),
)
