"""A SASRec (Kang and McAuley, 2018), and the factory that takes it through genrec-deploy. See docs/modules.md.

    genrec-deploy export examples/sasrec.py:build_spec --target onnx -o sasrec-onnx
    genrec-deploy verify sasrec-onnx --checkpoint examples/sasrec.py:build_spec

The weights are random and seeded. To use trained ones, set SASREC_WEIGHTS to a safetensors file of the state dict.
"""

import os

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

import genrec_deploy

ITEM_COUNT = 1000  # items have the IDs 1 to ITEM_COUNT
MAX_LENGTH = 50
PADDING_ID = 0


class Block(nn.Module):
    """Causal self-attention and a feed-forward network, each with layer normalization and a residual connection."""

    def __init__(self, width: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.attention_norm = nn.LayerNorm(width)
        self.qkv_projection = nn.Linear(width, 3 * width)
        self.output_projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, attention_mask: Tensor) -> Tensor:
        qkv = self.qkv_projection(self.attention_norm(states))
        query, key, value = qkv.unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, attention_mask)
        states = states + self.dropout(self.output_projection(attended.transpose(1, 2).flatten(2)))
        return states + self.dropout(self.feed_forward(states))


class SasRec(nn.Module):
    """Scores every item as the next one after a history."""

    def __init__(self, width: int = 64, head_count: int = 2, layer_count: int = 2, dropout: float = 0.2) -> None:
        super().__init__()
        self.item_embedding = nn.Embedding(ITEM_COUNT + 1, width, padding_idx=PADDING_ID)
        self.position_embedding = nn.Embedding(MAX_LENGTH, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, head_count, dropout) for _ in range(layer_count))
        self.final_norm = nn.LayerNorm(width)

    def forward(self, items: Tensor) -> dict[str, Tensor]:
        """Return "scores" (batch, ITEM_COUNT + 1) for `items` (batch, length), oldest first and padded at the start."""
        positions = torch.arange(items.shape[1], device=items.device)
        states = self.item_embedding(items) + self.position_embedding(items.shape[1] - 1 - positions)
        states = self.dropout(states)
        attention_mask = (positions[:, None] >= positions) & (items != PADDING_ID)[:, None, None, :]
        for block in self.blocks:
            states = block(states, attention_mask)
        return {"scores": self.final_norm(states[:, -1]) @ self.item_embedding.weight.T}


def build_spec(seed: int = 0) -> genrec_deploy.ModuleSpec:
    """Return the model with example requests. A real factory would take its examples from a log."""
    torch.manual_seed(seed)
    module = SasRec()
    if "SASREC_WEIGHTS" in os.environ:
        module.load_state_dict(load_file(os.environ["SASREC_WEIGHTS"]))

    generator = np.random.default_rng(0)
    examples = [{"items": generator.integers(1, ITEM_COUNT + 1, shape)} for shape in [(1, 7), (1, 20), (4, 35)]]
    examples[-1]["items"][0, :30] = PADDING_ID
    return genrec_deploy.ModuleSpec(
        module,
        examples=examples,
        dynamic_axes={"items": {0: "batch", 1: "length"}},
        axis_bounds={"batch": (1, 32), "length": (1, MAX_LENGTH)},
        value_bounds={"items": (0, ITEM_COUNT)},
    )


def build_other_spec() -> genrec_deploy.ModuleSpec:
    """Return the same architecture with other random weights, against which `verify` fails."""
    return build_spec(seed=1)
