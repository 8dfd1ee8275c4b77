"""Tiny T5 models with random weights, each saved and tokenized as the code base of one layout does."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.utils import murmurhash3_32
from transformers import T5Config, T5ForConditionalGeneration

from tests.support import perturb_parameters

CODES = np.random.default_rng(0).integers((5, 12, 256, 3), size=(60, 4)) * (50, 20, 1, 1)
LEVEL_OFFSETS = 256 * np.arange(4)
# The catalog as the LETTER code base writes it, with token names in place of codes.
LETTER_CATALOG = {
    f"item{row}": [f"<{letter}_{code}>" for letter, code in zip("abcd", codes, strict=True)]
    for row, codes in enumerate(CODES)
}
T5_VOCABULARY_SIZE = 32100
LETTER_TOKEN_NAMES = sorted({name for names in LETTER_CATALOG.values() for name in names})
LETTER_ADDED_TOKENS = {name: token for token, name in enumerate(LETTER_TOKEN_NAMES, T5_VOCABULARY_SIZE)}
HISTORY_ROWS_BY_USER = {"7": [], "ann": [3], "Zoë": list(range(25))}
PADDED_LENGTH = 81
T5_SIZES = {"d_model": 18, "d_ff": 29, "d_kv": 5, "num_heads": 3, "num_layers": 2, "num_decoder_layers": 3}
CUSTOM_LAYOUT = """
prefix = "net."
input = ["user", "codes", "end"]
first_code = 10
first_user = 4
users = "murmur3"
user_tokens = 6
start = 1
end = 2
history = 3
feed_forward = "gated-silu"
"""


def build_t5(vocabulary_size, is_tied=True, **config_overrides):
    torch.manual_seed(0)
    config = T5Config(
        vocab_size=vocabulary_size,
        tie_word_embeddings=is_tied,
        attn_implementation="eager",
        **T5_SIZES | config_overrides,
    )
    model = T5ForConditionalGeneration(config)
    if not is_tied:  # transformers 5 ties the matrices regardless of tie_word_embeddings
        model.lm_head.weight = torch.nn.Parameter(torch.randn(vocabulary_size, config.d_model) / 4)
        assert not model.config.scale_decoder_outputs
        assert not torch.equal(model.lm_head.weight, model.shared.weight)
    return perturb_parameters(model)


def save_state_dict(model, directory, prefix="model."):
    path = directory / "t5.pth"
    torch.save({prefix + key: tensor for key, tensor in model.state_dict().items()}, path)
    return path


def save_json_catalog(directory):
    path = directory / "items.json"
    path.write_text(json.dumps({f"item{row}": codes for row, codes in enumerate(CODES.tolist())}))
    return path


class ExternalTeacher:
    """The conventions of one code base.

    A subclass defines these methods:
        save_model(directory, **config_overrides): Set `model`, write it and its catalog, and return the arguments of
            `import`: the model's path, "--catalog", the catalog's path, "--layout" and the layout.
        tokenize_item(row): Return the code tokens of a row of `CODES`.
        build_input(code_tokens, user): Return the encoder's unpadded input.
    """

    max_history = 20
    start_token = 0
    pad_token = 0  # None if the input is not padded

    def get_item_id(self, row):
        return f"item{row}"

    def build_request(self, user, history_rows):
        return {"history": [self.get_item_id(row) for row in history_rows], "user": user}

    def build_requests(self):
        return [self.build_request(user, rows) for user, rows in HISTORY_ROWS_BY_USER.items()]

    def compute_expected_responses(self):
        """Return each request of `build_requests` with its "items" and "scores", as a line of `--expected`."""
        return [
            self.build_request(user, rows) | self.compute_top_items(user, rows)
            for user, rows in HISTORY_ROWS_BY_USER.items()
        ]

    @torch.no_grad()
    def compute_top_items(self, user, history_rows):
        """Score every item with transformers on a left-padded input, and return the top 10."""
        code_tokens = [token for row in history_rows[-self.max_history :] for token in self.tokenize_item(row)]
        input_tokens = self.build_input(code_tokens, user)
        pad_count = 0 if self.pad_token is None else PADDED_LENGTH - len(input_tokens)
        input_ids = torch.tensor([self.pad_token] * pad_count + input_tokens)
        attention_mask = torch.tensor([0] * pad_count + [1] * len(input_tokens))
        target_tokens = torch.tensor([self.tokenize_item(row) for row in range(len(CODES))])
        logits = self.model(
            input_ids=input_ids.expand(len(CODES), -1),
            attention_mask=attention_mask.expand(len(CODES), -1),
            decoder_input_ids=F.pad(target_tokens[:, :-1], (1, 0), value=self.start_token),
        ).logits
        item_scores = logits.log_softmax(2).gather(2, target_tokens[..., None]).sum((1, 2))
        top_scores, top_rows = item_scores.topk(10)
        return {"items": [self.get_item_id(row) for row in top_rows.tolist()], "scores": top_scores.tolist()}


class LetterTeacher(ExternalTeacher):
    """A transformers directory whose tokenizer has the codes as added tokens."""

    pad_token = None

    def save_model(self, directory, **config_overrides):
        vocabulary_size = T5_VOCABULARY_SIZE + len(LETTER_ADDED_TOKENS)
        self.model = build_t5(
            vocabulary_size, relative_attention_max_distance=40, layer_norm_epsilon=1e-3, **config_overrides
        )
        self.model.save_pretrained(directory / "t5")
        added_tokens = [{"id": token, "content": name} for name, token in LETTER_ADDED_TOKENS.items()]
        (directory / "t5/tokenizer.json").write_text(json.dumps({"added_tokens": added_tokens}))
        (directory / "items.json").write_text(json.dumps(LETTER_CATALOG))
        return directory / "t5", "--catalog", directory / "items.json", "--layout", "letter"

    def tokenize_item(self, row):
        return [LETTER_ADDED_TOKENS[name] for name in LETTER_CATALOG[self.get_item_id(row)]]

    def build_input(self, code_tokens, user):
        return [*code_tokens, 1]


class PlainTeacher(ExternalTeacher):
    """An input of codes only, and a .npy catalog whose items are numbered from 1."""

    def save_model(self, directory, **config_overrides):
        self.model = build_t5(1025, **config_overrides)
        np.save(directory / "codes.npy", CODES)
        return save_state_dict(self.model, directory), "--catalog", directory / "codes.npy", "--layout", "plain"

    def get_item_id(self, row):
        return str(row + 1)

    def tokenize_item(self, row):
        return (CODES[row] + LEVEL_OFFSETS + 1).tolist()

    def build_input(self, code_tokens, user):
        return code_tokens


class CtlabTeacher(ExternalTeacher):
    """An untied output matrix, and a hashed user token after the codes."""

    max_history = 19
    start_token = 3031
    pad_token = 3033

    def save_model(self, directory, **config_overrides):
        self.model = build_t5(3034, is_tied=False, **config_overrides)
        return save_state_dict(self.model, directory), "--catalog", save_json_catalog(directory), "--layout", "ctlab"

    def tokenize_item(self, row):
        return (CODES[row] + LEVEL_OFFSETS).tolist()

    def build_input(self, code_tokens, user):
        return [*code_tokens, 1024 + murmurhash3_32(user) % 2000]


class CustomTeacher(ExternalTeacher):
    """The conventions of `CUSTOM_LAYOUT`, which is passed as a TOML file."""

    max_history = 3
    start_token = 1

    def save_model(self, directory, **config_overrides):
        self.model = build_t5(1040, feed_forward_proj="gated-silu", **config_overrides)
        model_path = save_state_dict(self.model, directory, prefix="net.")
        layout_path = directory / "custom.toml"
        layout_path.write_text(CUSTOM_LAYOUT)
        return model_path, "--catalog", save_json_catalog(directory), "--layout", layout_path

    def tokenize_item(self, row):
        return (CODES[row] + LEVEL_OFFSETS + 10).tolist()

    def build_input(self, code_tokens, user):
        return [4 + murmurhash3_32(user) % 6, *code_tokens, 2]
