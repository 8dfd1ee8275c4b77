"""A T5 with one output head for each level, built from the blocks of transformers and from no code of the product."""

import itertools
import re

import numpy as np
import torch
from torch import nn
from transformers import T5Config, T5EncoderModel
from transformers.models.t5.modeling_t5 import T5Stack

from tests.support import perturb_parameters

WIDTH = 22
HIDDEN_WIDTH = 37
CODEBOOK_SIZE = 7
LEVEL_COUNT = 3
ALL_CODES = np.array(list(itertools.product(range(CODEBOOK_SIZE), repeat=LEVEL_COUNT)))
CODES = ALL_CODES[np.random.default_rng(0).permutation(len(ALL_CODES))[:41]]
# For each layout, the key prefix of each attribute of `LevelHeadModel`.
KEY_PREFIXES = {
    "grid": {
        "codes": "item_sid_embedding_table_encoder",
        "encoder": "encoder.encoder",
        "decoder": "decoder.decoder",
        "start": "decoder.bos_token",
        "heads": "decoder.decoder_mlp",
    },
    "rqvae-recommender": {
        "codes": "item_sid_embedding_table",
        "encoder": "encoder",
        "decoder": "t5_decoder",
        "start": "bos_token",
        "heads": "decoder_mlp",
    },
}
COMMON_KEY_PREFIXES = {"separator": "sep_token", "users": "user_embedding"}


class MlpSublayer(nn.Module):
    """A replacement for a block's feed-forward sublayer, with biases and `hidden_layer_count` hidden layers."""

    def __init__(self, layer_norm, hidden_layer_count):
        super().__init__()
        self.layer_norm = layer_norm
        layers = nn.Sequential(nn.Linear(WIDTH, HIDDEN_WIDTH))
        for output_width in [HIDDEN_WIDTH] * (hidden_layer_count - 1) + [WIDTH]:
            layers.extend([nn.ReLU(), nn.Linear(HIDDEN_WIDTH, output_width), nn.Dropout()])
        self.mlp = nn.ModuleDict({"model": layers})

    def forward(self, x):
        return x + self.mlp["model"](self.layer_norm(x))


class LevelHeadModel(nn.Module):
    """Item i of the catalog has the semantic ID `CODES[i]`."""

    def __init__(self, mlp_layers=None, user_count=0, has_separator=True, **config_overrides):
        super().__init__()
        torch.manual_seed(0)
        fields = {"vocab_size": 5, "d_model": WIDTH, "d_ff": HIDDEN_WIDTH, "d_kv": 9, "num_heads": 3} | config_overrides
        self.encoder = T5EncoderModel(T5Config(num_layers=2, **fields))
        self.decoder = T5Stack(T5Config(num_layers=1, is_decoder=True, is_encoder_decoder=False, **fields))
        if mlp_layers:
            for block in [*self.encoder.encoder.block, *self.decoder.block]:
                block.layer[-1] = MlpSublayer(block.layer[-1].layer_norm, mlp_layers)
        self.codes = nn.Embedding(LEVEL_COUNT * CODEBOOK_SIZE, WIDTH)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, CODEBOOK_SIZE, bias=False) for _ in range(LEVEL_COUNT))
        self.start = nn.Parameter(torch.randn(1, WIDTH))
        self.separator = nn.Parameter(torch.randn(1, WIDTH)) if has_separator else None
        self.users = nn.Embedding(user_count, WIDTH) if user_count else None
        perturb_parameters(self)

    def embed_items(self, codes):
        return self.codes(torch.as_tensor(codes) + CODEBOOK_SIZE * torch.arange(LEVEL_COUNT))

    @torch.no_grad()
    def compute_response(self, request, max_history, catalog_codes=CODES):
        """Return the best 10 items for `request`, by scoring every item."""
        inputs = [self.users.weight[int(request["user"]) % len(self.users.weight), None]] if self.users else []
        for item in request["history"][-max_history:]:
            inputs.append(self.embed_items(catalog_codes[int(item)]))
            if self.separator is not None:
                inputs.append(self.separator)
        states = self.encoder(inputs_embeds=torch.cat(inputs)[None]).last_hidden_state

        item_count = len(catalog_codes)
        decoder_inputs = torch.cat([self.start.expand(item_count, 1, -1), self.embed_items(catalog_codes)], 1)
        outputs = self.decoder(
            inputs_embeds=decoder_inputs, encoder_hidden_states=states.expand(item_count, -1, -1), use_cache=False
        ).last_hidden_state
        scores = sum(
            head(outputs[:, level]).log_softmax(1)[range(item_count), catalog_codes[:, level]]
            for level, head in enumerate(self.heads)
        )
        top_scores, top_rows = scores.topk(10)
        return {"items": list(map(str, top_rows.tolist())), "scores": top_scores.tolist()}

    def build_state_dict(self, layout):
        """Return the state dict with the key names of `layout`."""
        prefixes = KEY_PREFIXES[layout] | COMMON_KEY_PREFIXES
        state_dict = {re.sub(r"^\w+", lambda m: prefixes[m[0]], key): value for key, value in self.state_dict().items()}
        if layout == "rqvae-recommender":
            return state_dict | {"codebooks": torch.from_numpy(CODES)}
        state_dict |= self.encoder.state_dict(prefix="model.")
        return {key: value for key, value in state_dict.items() if not re.search("shared|embed_tokens", key)}

    def save_files(self, directory, layout):
        """Write the files that the training code of `layout` writes, and return the arguments that import them."""
        state_dict = self.build_state_dict(layout)
        if layout == "grid":
            checkpoint = {"state_dict": state_dict, "hyper_parameters": {"loss_function": nn.CrossEntropyLoss()}}
            torch.save(checkpoint, directory / "model.ckpt")
            torch.save(torch.from_numpy(CODES.T), directory / "codes.pt")
            return "import", directory / "model.ckpt", "--catalog", directory / "codes.pt"
        compiled_state_dict = {f"_orig_mod.{key}": value for key, value in state_dict.items()}
        optimizer = torch.optim.AdamW(self.parameters())
        checkpoint = {"iter": 9, "model": compiled_state_dict, "optimizer": optimizer.state_dict()}
        torch.save(checkpoint, directory / "model.pt")
        return "import", directory / "model.pt", "--catalog", directory / "model.pt"
