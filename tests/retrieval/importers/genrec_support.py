"""A tiny teacher and student with random weights, in the format of the Sid-Mlp paper's code (the genrec layout)."""

import json

import torch
from transformers import T5Config, T5ForConditionalGeneration

from tests.support import perturb_parameters

CATALOG = {f"item{i}": [i % 5, i // 5 % 3, i * 7 % 4] for i in range(40)}
CODEBOOK_SIZES = (5, 3, 4)
CODEBOOK_OPTIONS = ("--codebook-size", 5, "--codebook-size", 3, "--codebook-size", 4)
LEVEL_OFFSETS = (1, 6, 9)  # the token of each level's code 0
FIRST_USER_TOKEN = 13  # the user tokens are followed by the end token, which is the last
WIDTH = 22
STUDENT_HEAD_COUNT = 3
STUDENT_HEAD_WIDTH = 4


def build_external_t5(user_token_count=1, seed=0):
    torch.manual_seed(seed)
    config = T5Config(
        vocab_size=FIRST_USER_TOKEN + user_token_count + 1,
        d_model=WIDTH,
        d_ff=31,
        d_kv=7,
        num_heads=3,
        num_layers=3,
        num_decoder_layers=2,
    )
    return perturb_parameters(T5ForConditionalGeneration(config))


def build_teacher_state_dict(t5):
    return {f"t5.{key}": tensor.clone() for key, tensor in t5.state_dict().items()}


def build_student_checkpoint(t5, head_layer_count=1):
    """Return what the paper's code saves for a Sid-Mlp student of `t5`."""
    feed_forward_width = 17
    mlp_width = 9
    linear_shapes = {
        "query_proj": (WIDTH, WIDTH),
        "ffn.0": (feed_forward_width, WIDTH),
        "ffn.3": (WIDTH, feed_forward_width),
    }
    norm_shapes = {"norm1": (WIDTH,), "norm2": (WIDTH,)}
    for level, codebook_size in enumerate(CODEBOOK_SIZES, 1):
        linear_shapes[f"head{level}.0"] = (mlp_width, WIDTH * level)
        linear_shapes[f"head{level}.{3 + head_layer_count}"] = (codebook_size, mlp_width)
        norm_shapes[f"head{level}.1"] = (mlp_width,)
        for layer in range(1, head_layer_count):
            linear_shapes[f"head{level}.{3 + layer}.fc"] = (mlp_width, mlp_width)
            norm_shapes[f"head{level}.{3 + layer}.norm"] = (mlp_width,)

    inner_width = STUDENT_HEAD_COUNT * STUDENT_HEAD_WIDTH
    shapes = {f"cross_attn.{name}_proj.weight": (inner_width, WIDTH) for name in "qkv"}
    shapes["cross_attn.out_proj.weight"] = (WIDTH, inner_width)
    for name, shape in (linear_shapes | norm_shapes).items():
        shapes[f"{name}.weight"] = shape
        shapes[f"{name}.bias"] = shape[:1]

    state_dict = {key: 0.5 * torch.randn(shape) for key, shape in shapes.items()}
    state_dict["embedding.weight"] = t5.shared.weight.data
    return {"model_state_dict": state_dict, "args": {"num_heads": STUDENT_HEAD_COUNT}, "model_type": "SID-MLP"}


def tokenize_items(items):
    """Return the concatenated code tokens of `items`."""
    return [offset + code for item in items for offset, code in zip(LEVEL_OFFSETS, CATALOG[item], strict=True)]


def tokenize_history(t5, history, user_index=0):
    """Return the encoder's input: the user token, the history's code tokens and the end token."""
    end_token = t5.config.vocab_size - 1
    return torch.tensor([FIRST_USER_TOKEN + user_index, *tokenize_items(history), end_token])


def save_teacher(directory, t5):
    """Write teacher.pth and its catalog, items.sem_ids."""
    torch.save(build_teacher_state_dict(t5), directory / "teacher.pth")
    (directory / "items.sem_ids").write_text(json.dumps(CATALOG))


def build_import_command(directory, file_name="teacher.pth", codebook_options=CODEBOOK_OPTIONS):
    """Return the arguments that import the output of `save_teacher` as `directory`/teacher."""
    options = ("--catalog", directory / "items.sem_ids", *codebook_options, "-o", directory / "teacher")
    return "import", directory / file_name, *options
