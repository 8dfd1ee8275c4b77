"""Briefly fine-tune a small language model on a catalog's semantic IDs, so that it can be imported as a teacher.

    python examples/tune_language_model.py log.csv catalog.json tuned
    genrec-deploy import tuned --catalog catalog.json --prompt-file tuned/prompt.txt --separator , -o teacher

Each user's last two items are held out, for `distill` and `evaluate`.
"""

import argparse
import json
import random
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import duckdb
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

SEPARATOR = ","
# The prompt ends with the separator, so every item of a history is a training target for the text before it.
PROMPT = "A customer bought these items, and then one more:\n{history},"
HELD_OUT_ITEM_COUNT = 2
MAX_SEQUENCE_ITEMS = 21  # a history of 20 items, and the next item
# The new tokens' embeddings are untrained, so they need a higher learning rate than the pretrained layers.
EMBEDDING_LEARNING_RATE = 1e-2
MAX_GRADIENT_NORM = 1.0
LOG_INTERVAL_STEPS = 20


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=Path, help="a CSV file with the columns user, item and time")
    parser.add_argument("catalog", type=Path, help='a JSON file such as {"item": [12, 7, 0]}')
    parser.add_argument("output", type=Path, help="the directory to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face model name or directory")
    parser.add_argument("--steps", type=int, default=300, help="the number of optimizer steps")
    parser.add_argument("--batch", type=int, default=16, help="users per step")
    parser.add_argument("--learning-rate", type=float, default=5e-4, help="of the pretrained layers")
    return parser.parse_args()


def read_item_tokens(catalog_path: Path) -> dict[str, list[str]]:
    """Return each item's codes as token names: [12, 7, 0] becomes ["<a_12>", "<b_7>", "<c_0>"]."""
    catalog = json.loads(catalog_path.read_bytes())
    return {
        item: [f"<{letter}_{code}>" for letter, code in zip(ascii_lowercase, codes, strict=False)]
        for item, codes in catalog.items()
    }


def read_training_texts(log_path: Path, item_tokens: dict[str, list[str]]) -> list[str]:
    """Return one filled-in prompt for each user who has at least two training items, ordered by history length."""
    query = """
        SELECT list(item ORDER BY time) FROM read_csv(?, types = {'item': 'VARCHAR'})
        GROUP BY user HAVING count(*) > 3 ORDER BY count(*), user
    """
    texts = []
    for (items,) in duckdb.execute(query, [str(log_path)]).fetchall():
        training_items = items[:-HELD_OUT_ITEM_COUNT][-MAX_SEQUENCE_ITEMS:]
        history = SEPARATOR.join("".join(item_tokens[item]) for item in training_items)
        texts.append(PROMPT.replace("{history}", history))
    return texts


def add_code_tokens(model: Any, tokenizer: Any, item_tokens: dict[str, list[str]]) -> int:
    """Append the code tokens to the tokenizer and to the model's embedding. Return the ID of the first."""
    first_code_token = len(tokenizer)
    tokenizer.add_tokens(sorted({token for tokens in item_tokens.values() for token in tokens}))
    embedding = model.resize_token_embeddings(len(tokenizer)).weight.data
    # The new rows start almost equal, so add noise to separate them.
    pretrained_std = embedding[:first_code_token].std()
    embedding[first_code_token:] += torch.randn_like(embedding[first_code_token:]) * pretrained_std / 4
    return first_code_token


def compute_loss(model: Any, token_ids: torch.Tensor, first_code_token: int) -> torch.Tensor:
    """Return the next-token cross-entropy of `token_ids` (batch, tokens), over the targets that are code tokens."""
    targets = token_ids[:, 1:]
    is_code = targets >= first_code_token
    with torch.autocast("cuda", torch.bfloat16, enabled=token_ids.is_cuda):  # most CPUs emulate bf16 slowly
        states = model.base_model(token_ids[:, :-1], use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(states[is_code])
    return F.cross_entropy(logits.float(), targets[is_code])


def train_model(model: Any, tokenizer: Any, texts: list[str], first_code_token: int, args: argparse.Namespace) -> None:
    """Fine-tune all weights of `model` in place, on a GPU if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).train()
    step_count = args.steps
    batch_size = args.batch
    # The input and output embeddings are one parameter if the model ties them.
    embeddings = list(dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]))
    layer_parameters = [parameter for parameter in model.parameters() if parameter not in set(embeddings)]
    parameter_groups = [
        {"params": embeddings, "lr": EMBEDDING_LEARNING_RATE},
        {"params": layer_parameters, "lr": args.learning_rate},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, step_count // 10, step_count)
    for step in range(step_count):
        # Consecutive texts have similar lengths, so a batch needs little padding.
        start = random.randrange(max(1, len(texts) - batch_size + 1))
        batch = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt")
        loss = compute_loss(model, batch["input_ids"].to(device), first_code_token)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % LOG_INTERVAL_STEPS == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    """Fine-tune the model, and save it with its tokenizer and its prompt."""
    args = parse_arguments()
    item_tokens = read_item_tokens(args.catalog)
    texts = read_training_texts(args.log, item_tokens)

    torch.manual_seed(0)
    random.seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    first_code_token = add_code_tokens(model, tokenizer, item_tokens)
    train_model(model, tokenizer, texts, first_code_token, args)

    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    (args.output / "prompt.txt").write_text(PROMPT)


main()
