"""Detects a language model that runs in eager PyTorch, but that `export` could not trace or convert."""

from pathlib import Path

import torch
from torch import Tensor, nn

from genrec_deploy.core.errors import InputError, get_first_line
from genrec_deploy.core.logging import log_info, suppress_library_warnings
from genrec_deploy.retrieval.modeling.language_model import Backbone, KVCacheState

# These are known to export, so they skip the trial export, whose time grows with the number of layers.
EXPORTABLE_MODEL_TYPES = ("gpt2", "gpt_neox", "llama", "qwen2", "qwen3")
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
EXAMPLE_SHAPE = (2, 5)  # (batch, tokens)


class _PromptModule(nn.Module):
    """The part of an exported graph that transformers supplies: one pass through the layers of `backbone`."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, embeddings: Tensor) -> Tensor:
        return KVCacheState(self.backbone).run_prompts(embeddings)[-1]


def check_backbone_exports(backbone: Backbone, width: int, directory: Path) -> None:
    """Raise InputError unless the layers of `backbone`, whose input has `width` features, trace and convert to ONNX."""
    config = backbone.model.config
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope_type in LENGTH_DEPENDENT_ROPE_TYPES:
        raise InputError(
            f'{directory} cannot be exported: with rope_type "{rope_type}", its position frequencies depend on the '
            "input's length. Use a model with fixed frequencies."
        )
    if config.model_type in EXPORTABLE_MODEL_TYPES:
        return

    log_info(f"checking that the {config.model_type} architecture can be exported.")
    example_inputs = (torch.zeros(*EXAMPLE_SHAPE, width),)
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    try:
        with suppress_library_warnings(), torch.no_grad():
            program = torch.export.export(
                _PromptModule(backbone).eval(),
                example_inputs,
                dynamic_shapes=dynamic_shapes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
            torch.onnx.export(program, optimize=False, verbose=False)
    except Exception as error:  # the exporters raise many exception types
        raise InputError(
            f"{directory} cannot be exported: its {config.model_type} layers do not convert to a graph "
            f"({get_first_line(_get_root_cause(error))}). Mixture-of-experts layers are a common cause. "
            f"Use an architecture that exports, such as {', '.join(EXPORTABLE_MODEL_TYPES)}."
        ) from None


def _get_root_cause(error: BaseException) -> BaseException:
    return _get_root_cause(error.__cause__) if error.__cause__ else error
