"""Imports a Sid-Mlp or Sid-Mlp++ student that the paper's code saved."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from genrec_deploy.artifacts.config_files import validate_config
from genrec_deploy.artifacts.external_weights import ExternalStateDict, describe_source_file, read_weights
from genrec_deploy.artifacts.manifest import open_checkpoint
from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.core.errors import InputError, format_value, suggest_choices
from genrec_deploy.core.schema import Json
from genrec_deploy.retrieval.checkpoint import read_teacher, write_model
from genrec_deploy.retrieval.config import SidMlpConfig
from genrec_deploy.retrieval.modeling.base import Teacher
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp, build_student

MODEL_TYPES = ("SID-MLP", "SID-MLP++")
# For each submodule of an encoder MLP, its index in the external `nn.Sequential`.
ENCODER_MLP_INDICES = {"up": 0, "norm": 1, "down": 4}
# For each submodule of the read-out, its external name.
READ_OUT_NAMES = {
    "query": "query_proj",
    "q": "cross_attn.q_proj",
    "k": "cross_attn.k_proj",
    "v": "cross_attn.v_proj",
    "o": "cross_attn.out_proj",
    "up": "ffn.0",
    "down": "ffn.3",
    "norm1": "norm1",
    "norm2": "norm2",
}


def import_student(
    model_path: Path, teacher_path: Path, output: ArtifactWriter, encoder_path: Path | None = None
) -> None:
    """Convert an external student, and write it as a checkpoint.

    Args:
        teacher_path: The checkpoint of the imported teacher from which the student was distilled.
        encoder_path: The file with the MLP encoder, which Sid-Mlp++ requires.

    Raises:
        InputError: If a file is malformed, or the student has another teacher.
    """
    output.check_destination("checkpoint", teacher_path)
    teacher_checkpoint = open_checkpoint(teacher_path)
    teacher, assets = read_teacher(teacher_checkpoint)
    contents = read_weights(model_path)
    if isinstance(contents.get("args"), SimpleNamespace):
        contents["args"] = vars(contents["args"])
    _check_student_file(contents, model_path, encoder_path)
    weights = ExternalStateDict(model_path, contents["model_state_dict"], "a Sid-Mlp student of this teacher")
    if not _has_teacher_embedding(weights, teacher):
        raise InputError(
            f"{model_path} was not distilled from {teacher_path}: their embeddings differ. "
            "Pass the student's teacher as --teacher."
        )

    config_fields = {"heads": contents["args"]["num_heads"]} | _infer_student_sizes(weights)
    origin = describe_source_file(model_path) | {"teacher": teacher_checkpoint.manifest.sha256}
    encoder_weights = _read_encoder_weights(encoder_path) if encoder_path else None
    if encoder_weights:
        config_fields["encoder"] = _infer_encoder_sizes(encoder_weights)
        origin["encoder"] = describe_source_file(encoder_weights.path)
    config = validate_config(SidMlpConfig, config_fields, model_path)

    student = build_student(teacher, config)
    key_map = {
        key: _to_external_key(key, config.head_layers)
        for key in student.state_dict()
        if not key.startswith(("encoder.", "embedding."))
    }
    weights.load_into(student, key_map)
    if encoder_weights:
        _load_encoder(student, encoder_weights)
    write_model(student, dataclasses.replace(assets, config=student.config), origin, output)


def _check_student_file(contents: dict[str, Any], model_path: Path, encoder_path: Path | None) -> None:
    """Check that `contents` is a student, and that there is an encoder file if and only if it needs one."""
    if not all(isinstance(contents.get(key), dict) for key in ("model_state_dict", "args")):
        raise InputError(
            f'{model_path} is not a student: it has no "model_state_dict" and "args". For a teacher, pass --catalog.'
        )
    model_type = contents.get("model_type")
    if model_type not in MODEL_TYPES:
        raise InputError(
            f"{model_path} has the model_type {format_value(model_type)}. {suggest_choices(model_type, MODEL_TYPES)}"
        )
    needs_encoder = model_type == "SID-MLP++" or bool(contents["args"].get("encoder_ckpt"))
    if needs_encoder and not encoder_path:
        raise InputError(f"{model_path} has its encoder in a separate file. Pass that file as --encoder.")
    if encoder_path and not needs_encoder:
        raise InputError(f"{model_path} uses its teacher's encoder. Remove --encoder.")
    if "num_heads" not in contents["args"]:
        raise InputError(f'{model_path}: its "args" lack num_heads, which cannot be inferred from the weights. Add it.')


def _has_teacher_embedding(weights: ExternalStateDict, teacher: Teacher) -> bool:
    """Return whether `teacher` is a T5 with the same embedding as the student, apart from rounding."""
    student_embedding = weights["embedding.weight"]
    teacher_embedding = teacher.embedding.weight
    if teacher.config.language or student_embedding.shape != teacher_embedding.shape:
        return False
    return student_embedding.allclose(teacher_embedding, rtol=1e-2, atol=1e-4)


def _infer_student_sizes(weights: ExternalStateDict) -> Json:
    """Return the fields of `SidMlpConfig` that the weights determine."""
    return {
        "inner": weights.get_matrix_shape("cross_attn.q_proj.weight")[0],
        "hidden": weights.get_matrix_shape("ffn.0.weight")[0],
        "head_hidden": weights.get_matrix_shape("head1.0.weight")[0],
        "head_layers": 1 + weights.count_keys(r"head1\.\d+\.fc\.weight"),
    }


def _infer_encoder_sizes(weights: ExternalStateDict) -> Json:
    """Return the fields of `MlpEncoderConfig` that the weights determine."""
    return {
        "layers": weights.count_keys(r"layers\.\d+\.0\.0\.weight"),
        "hidden": weights.get_matrix_shape("layers.0.0.0.weight")[0],
    }


def _read_encoder_weights(path: Path) -> ExternalStateDict:
    return ExternalStateDict(path, read_weights(path), "a Sid-Mlp++ encoder for this teacher")


def _load_encoder(student: SidMlp, weights: ExternalStateDict) -> None:
    """Load the MLP encoder, with its position embedding truncated to the teacher's longest input."""
    max_length = student.config.vocabulary.max_sequence_length
    position_count = weights.get_matrix_shape("pos_embed.weight")[0]
    if position_count < max_length:
        raise InputError(
            f"{weights.path} has {position_count} positions, but the teacher's longest history has {max_length} "
            "tokens. Import the teacher with a smaller --max-history."
        )
    key_map = {}
    for key in student.encoder.state_dict().keys() - {"positions.weight"}:
        *mlp_path, submodule, parameter = key.split(".")
        if mlp_path:
            key_map[key] = ".".join([*mlp_path, str(ENCODER_MLP_INDICES[submodule]), parameter])
        else:
            key_map[key] = key
    positions = weights["pos_embed.weight"][:max_length]
    weights.load_into(student.encoder, key_map, precomputed={"positions.weight": positions})


def _to_external_key(key: str, head_layer_count: int) -> str:
    """Return the external key for a state dict key of the read-out or of a head."""
    component, *module_path, parameter = key.split(".")
    if component == "read_out":
        return f"{READ_OUT_NAMES[module_path[0]]}.{parameter}"

    level = int(module_path[0])
    is_linear = module_path[1] == "linears"
    layer = int(module_path[2])
    # An external head is an `nn.Sequential`: Linear, LayerNorm, GELU, Dropout, one block per further layer, Linear.
    first_block_index = 4
    block_index = first_block_index + layer - 1
    if layer == 0:
        submodule = "0" if is_linear else "1"
    elif layer == head_layer_count:
        submodule = str(block_index)
    else:
        submodule = f"{block_index}.{'fc' if is_linear else 'norm'}"
    return f"head{level + 1}.{submodule}.{parameter}"
