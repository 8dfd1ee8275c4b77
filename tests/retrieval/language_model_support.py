"""A tiny language model with random weights, saved with its tokenizer and its catalog."""

import json

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support import perturb_parameters

PROMPT = "they bought {history} and {then}"  # only {history} is a placeholder
UNKNOWN_TOKEN = "?"
BASE_TOKENS = [UNKNOWN_TOKEN, "they", "bought", "and", "{then}", ","]
COMMON_CONFIG = {"hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 4, "num_attention_heads": 4}
CONFIGS_BY_MODEL_TYPE = {
    "llama": COMMON_CONFIG | {"num_key_value_heads": 2},
    "gpt_neox": COMMON_CONFIG | {"hidden_size": 32, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3},
    "qwen2": COMMON_CONFIG | {"num_key_value_heads": 2, "tie_word_embeddings": True},
    "qwen3": COMMON_CONFIG | {"num_key_value_heads": 2, "head_dim": 10},
    "mistral": COMMON_CONFIG | {"num_key_value_heads": 2},
    "qwen3_moe": COMMON_CONFIG
    | {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": COMMON_CONFIG | {"head_dim": 6, "final_logit_softcapping": 0.5},
}
CATALOG = {f"item{i}": [i % 5 * 2, i // 5 % 3, i // 15] for i in range(40)}


def list_code_tokens(item):
    """Return the token names of `item`, such as ["<a_2>", "<b_0>", "<c_1>"]."""
    return [f"<{letter}_{code}>" for letter, code in zip("abc", CATALOG[item], strict=True)]


def save_language_model(directory, model_type="llama", **config_overrides):
    """Write the model to `directory`/lm and its catalog to items.json. Return the model and its tokenizer."""
    base_vocabulary = {token: index for index, token in enumerate(BASE_TOKENS)}
    word_tokenizer = Tokenizer(models.WordLevel(base_vocabulary, UNKNOWN_TOKEN))
    word_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer)
    tokenizer.add_tokens(sorted({token for item in CATALOG for token in list_code_tokens(item)}))

    torch.manual_seed(0)
    config_fields = CONFIGS_BY_MODEL_TYPE[model_type] | config_overrides
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer) + 3, initializer_range=0.2, **config_fields
    )
    model = perturb_parameters(transformers.AutoModelForCausalLM.from_config(config))

    model.save_pretrained(directory / "lm")
    tokenizer.save_pretrained(directory / "lm")
    (directory / "items.json").write_text(json.dumps(CATALOG))
    return model, transformers.AutoTokenizer.from_pretrained(directory / "lm")


def build_import_command(directory, prompt=PROMPT):
    """Return the arguments that import the output of `save_language_model` as `directory`/teacher."""
    catalog_path = directory / "items.json"
    return "import", directory / "lm", "--catalog", catalog_path, "--prompt", prompt, "-o", directory / "teacher"
