"""The commands in docs/importing.md for MiniOneRec and OpenOneRec, on tiny random Qwen2 and Qwen3 models."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import duckdb
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

import genrec_deploy
from genrec_deploy.core.family import CatalogSource
from genrec_deploy.retrieval.family import RETRIEVAL
from tests.retrieval.language_model_support import CATALOG, CONFIGS_BY_MODEL_TYPE
from tests.support import ROOT, assert_same_responses, perturb_parameters, run_cli, run_cli_expecting_error

HISTORY = ["item3", "item17", "item30"]
NEWLINE = "\n"
MARKER_TOKENS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|sid_begin|>", "<|sid_end|>"]


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_code_tokens(prefix):
    """Return the names of each item's code tokens."""
    return {
        item: [f"<{prefix}{letter}_{code}>" for letter, code in zip("abc", codes, strict=True)]
        for item, codes in CATALOG.items()
    }


def save_qwen(model_type, code_tokens):
    """Write a model and a byte-level Qwen tokenizer to ./tuned, and return both."""
    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(MARKER_TOKENS + sorted({name for names in code_tokens.values() for name in names}))
    torch.manual_seed(0)
    fields = CONFIGS_BY_MODEL_TYPE[model_type] | {"num_hidden_layers": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer) + 3, **fields)
    model = perturb_parameters(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained("tuned")
    tokenizer.save_pretrained("tuned")
    return model, tokenizer


def run_documented_commands(heading, *extra_options):
    page = (ROOT / "docs/importing.md").read_text()
    script = re.search(rf"### {heading}\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    prompt_script, import_arguments = script.split("genrec-deploy ")
    subprocess.run(["sh", "-c", prompt_script], check=True)
    run_cli(*shlex.split(import_arguments.replace("\\\n", "")), *extra_options)


@torch.no_grad()
def assert_teacher_matches(model, tokenizer, prompt_text, code_tokens):
    prompt_tokens = tokenizer(prompt_text)["input_ids"]
    tokens = torch.tensor([prompt_tokens + tokenizer.convert_tokens_to_ids(names) for names in code_tokens.values()])
    log_probs = model(tokens).logits[:, -4:-1].log_softmax(2)
    top_scores, top_rows = log_probs.gather(2, tokens[:, -3:, None]).sum((1, 2)).topk(10)
    expected_response = {"items": [f"item{row}" for row in top_rows.tolist()], "scores": top_scores.tolist()}
    assert_same_responses(genrec_deploy.load("teacher").predict([{"history": HISTORY}]), [expected_response])


def test_minionerec_commands_import_a_qwen2():
    code_tokens = build_code_tokens("")
    model, tokenizer = save_qwen("qwen2", code_tokens)
    Path("Industrial_and_Scientific.index.json").write_text(json.dumps(code_tokens))
    run_documented_commands("MiniOneRec")

    history_text = ", ".join("".join(code_tokens[item]) for item in HISTORY)
    question = "Can you predict the next possible item that the user may expect?"
    prompt_text = (
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        f"Write a response that appropriately completes the request. \n\n### Instruction:\n{question}\n\n"
        f"### User Input: \nThe user has interacted with items {history_text} in chronological order. {question}\n\n"
        "### Response:\n"
    )
    assert_teacher_matches(model, tokenizer, prompt_text, code_tokens)


def test_openonerec_commands_import_a_qwen3():
    code_tokens = build_code_tokens("s_")
    model, tokenizer = save_qwen("qwen3", code_tokens)
    rows = ", ".join(f"('{item}', {codes})" for item, codes in CATALOG.items())
    duckdb.sql(f"COPY (FROM (VALUES {rows}) t(pid, sid)) TO 'pid2sid.parquet'")
    run_documented_commands("OpenOneRec", "--max-history", 8)  # the score check is slow on 512 items

    history_text = "".join(f"<|sid_begin|>{''.join(code_tokens[item])}<|sid_end|>" for item in HISTORY)
    prompt_text = (
        f"<|im_start|>system\nSYSTEM_TEXT<|im_end|>\n<|im_start|>user\nUSER_TEXT\n{history_text}/no_think<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n<|sid_begin|>"
    )
    assert_teacher_matches(model, tokenizer, prompt_text, code_tokens)


def build_collision_only_tokens(item_count):
    """Return each item's code tokens. Of every five items, two collide, and have a fourth code that counts from 1."""
    code_tokens = {}
    for row in range(item_count):
        group, index = divmod(row, 5)
        names = [f"<a_{group % 3}>", f"<b_{group // 3}>", f"<c_{min(index, 3)}>"]
        code_tokens[f"item{row}"] = names + [f"<d_{index - 2}>"] * (index >= 3)
    return code_tokens


@torch.no_grad()
def compute_collision_only_response(model, tokenizer, history, code_tokens):
    """Score the first four tokens of each item's text, which is its codes and then a newline."""
    history_text = ", ".join("".join(code_tokens[item]) for item in history)
    texts = [f"{history_text}\nnext:{''.join([*names, NEWLINE][:4])}" for names in code_tokens.values()]
    tokens = torch.tensor(tokenizer(texts)["input_ids"])
    log_probs = model(tokens).logits[:, -5:-1].log_softmax(2)
    top_scores, top_rows = log_probs.gather(2, tokens[:, -4:, None]).sum((1, 2)).topk(10)
    return {"items": [list(code_tokens)[row] for row in top_rows.tolist()], "scores": top_scores.tolist()}


def test_ids_with_a_last_code_only_on_collisions_are_scored_with_the_item_end():
    all_tokens = build_collision_only_tokens(30)
    model, tokenizer = save_qwen("qwen2", all_tokens)
    code_tokens = build_collision_only_tokens(20)
    Path("items.json").write_text(json.dumps(code_tokens))
    arguments = ("import", "tuned", "--catalog", "items.json", "--prompt", "{history}\nnext:", "--max-history", 4)
    assert "as --item-end" in run_cli_expecting_error(*arguments, "-o", "teacher")
    assert "In Bash, write $'\\n'" in run_cli_expecting_error(*arguments, "--item-end", "\\n", "-o", "teacher")
    run_cli(*arguments, "--item-end", NEWLINE, "-o", "teacher")

    histories = [["item0", "item4", "item7"], [], ["item3"], ["item1", "item2"]]
    requests = [{"history": history} for history in histories]
    teacher = genrec_deploy.load("teacher")
    expected_responses = [compute_collision_only_response(model, tokenizer, h, code_tokens) for h in histories]
    assert_same_responses(teacher.predict(requests), expected_responses)

    # A catalog update applies the same rule, also to a file in which no item collides.
    short_tokens = {item: names for item, names in all_tokens.items() if len(names) == 3}
    for updated_tokens in (all_tokens, short_tokens):
        Path("updated.json").write_text(json.dumps(updated_tokens))
        updated_teacher, diff = RETRIEVAL.export.update_catalog(teacher, CatalogSource(Path("updated.json")), {})
        assert diff.recoded == 0
        expected_response = compute_collision_only_response(model, tokenizer, histories[-1], updated_tokens)
        assert_same_responses(updated_teacher.predict(requests[-1:]), [expected_response])
    Path("updated.json").write_text(json.dumps(code_tokens | {"new": [0, 0, 3, 3]}))
    with pytest.raises(genrec_deploy.InputError, match="no token for a code above 2"):
        RETRIEVAL.export.update_catalog(teacher, CatalogSource(Path("updated.json")), {})

    # The teacher cache has one state for each code of a history, so it must count the shorter IDs.
    sequences = {user: [f"item{(user + 3 * step) % 20}" for step in range(4 + user % 4)] for user in range(12)}
    Path("log.json").write_text(json.dumps(sequences))
    run_cli("distill", "teacher", "--data", "log.json", "--epochs", 1, "--floor", 0, "-o", "student")
