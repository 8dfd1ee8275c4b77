"""Importing Sid-Mlp and Sid-Mlp++ students, against a direct implementation of the paper's equations."""

import argparse

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import genrec_deploy
from tests.retrieval.importers.genrec_support import (
    CATALOG,
    STUDENT_HEAD_COUNT,
    STUDENT_HEAD_WIDTH,
    WIDTH,
    build_external_t5,
    build_import_command,
    build_student_checkpoint,
    build_teacher_state_dict,
    save_teacher,
    tokenize_history,
    tokenize_items,
)
from tests.support import perturb_parameters, run_cli, run_cli_expecting_error


class ExternalMlpEncoder(nn.Module):
    """The encoder of Sid-Mlp++, with the state dict keys of the paper's code. Each layer has one MLP per level."""

    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Embedding(256, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.layers = nn.ModuleList(nn.ModuleList(self.build_mlp() for _ in range(3)) for _ in range(2))

    @staticmethod
    def build_mlp():
        return nn.Sequential(nn.Linear(2 * WIDTH, 13), nn.LayerNorm(13), nn.GELU(), nn.Dropout(), nn.Linear(13, WIDTH))

    def forward(self, embeddings):
        """Encode one sequence `(tokens, width)`. The user and end tokens use the last level's MLP."""
        item_count = (len(embeddings) - 2) // 3
        levels = [2, *[0, 1, 2] * item_count, 2]
        states = embeddings + self.pos_embed.weight[: len(embeddings)]
        for mlps in self.layers:
            mean_state = states.mean(0)
            updates = [mlps[level](torch.cat([state, mean_state])) for state, level in zip(states, levels, strict=True)]
            states = states + torch.stack(updates)
        return self.norm(states)


class ReferenceStudent:
    """Scores one item at a time by the paper's equations. Without `mlp_encoder`, it uses the encoder of `t5`."""

    def __init__(self, t5, checkpoint, head_layer_count=1, mlp_encoder=None):
        self.t5 = t5
        self.weights = checkpoint["model_state_dict"]
        self.head_layer_count = head_layer_count
        self.mlp_encoder = mlp_encoder

    def apply_linear(self, name, x):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def apply_norm(self, name, x):
        return F.layer_norm(x, x.shape, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def project_heads(self, name, x):
        return self.apply_linear(name, x).unflatten(-1, (STUDENT_HEAD_COUNT, STUDENT_HEAD_WIDTH))

    def encode_history(self, history):
        tokens = tokenize_history(self.t5, history)
        if self.mlp_encoder:
            return self.mlp_encoder(self.weights["embedding.weight"][tokens])
        return self.t5.encoder(tokens[None]).last_hidden_state[0]

    def compute_context(self, states):
        """Pool the encoder's `states` with one cross-attention block."""
        pooled = self.apply_linear("query_proj", states.mean(0))
        query = self.project_heads("cross_attn.q_proj", pooled)
        keys = self.project_heads("cross_attn.k_proj", states)
        values = self.project_heads("cross_attn.v_proj", states)
        attention_logits = torch.einsum("hd,shd->sh", query, keys) / STUDENT_HEAD_WIDTH**0.5
        attended = torch.einsum("sh,shd->hd", attention_logits.softmax(0), values)
        x = self.apply_norm("norm1", pooled + self.apply_linear("cross_attn.out_proj", attended.flatten()))
        hidden = self.apply_linear("ffn.0", x).relu()
        return self.apply_norm("norm2", x + self.apply_linear("ffn.3", hidden))

    def compute_logits(self, level, head_input):
        head = f"head{level + 1}"
        hidden = self.apply_linear(f"{head}.0", head_input)
        hidden = F.gelu(self.apply_norm(f"{head}.1", hidden))
        for layer in range(1, self.head_layer_count):
            hidden = self.apply_linear(f"{head}.{3 + layer}.fc", hidden)
            hidden = F.gelu(self.apply_norm(f"{head}.{3 + layer}.norm", hidden))
        return self.apply_linear(f"{head}.{3 + self.head_layer_count}", hidden)

    @torch.no_grad()
    def compute_score(self, history, item):
        """Return the log-probability of `item`, with each level normalized over the catalog's valid next codes."""
        item_codes = CATALOG[item]
        head_input = self.compute_context(self.encode_history(history))
        score = 0
        for level, token in enumerate(tokenize_items([item])):
            logits = self.compute_logits(level, head_input)
            valid_codes = sorted({codes[level] for codes in CATALOG.values() if codes[:level] == item_codes[:level]})
            score += logits[item_codes[level]] - logits[valid_codes].logsumexp(0)
            head_input = torch.cat([head_input, self.weights["embedding.weight"][token]])
        return score.item()


@pytest.fixture
def t5(tmp_path):
    """An external T5, which is already imported as `tmp_path`/teacher."""
    model = build_external_t5()
    save_teacher(tmp_path, model)
    run_cli(*build_import_command(tmp_path))
    return model


def build_student_import_command(directory):
    return "import", directory / "student.pth", "--teacher", directory / "teacher", "-o", directory / "student"


def assert_scores_match(student_path, reference, histories):
    responses = genrec_deploy.load(student_path).predict([{"history": history} for history in histories])
    for history, response in zip(histories, responses, strict=True):
        expected_scores = [reference.compute_score(history, item) for item in response["items"]]
        assert response["scores"] == pytest.approx(expected_scores, abs=1e-4)


@pytest.mark.parametrize("head_layer_count", [1, 3])
def test_sid_mlp_scores_match_the_reference(t5, tmp_path, head_layer_count):
    checkpoint = build_student_checkpoint(t5, head_layer_count)
    torch.save(checkpoint, tmp_path / "student.pth")
    run_cli(*build_student_import_command(tmp_path))
    assert_scores_match(tmp_path / "student", ReferenceStudent(t5, checkpoint, head_layer_count), [["item4", "item9"]])


def test_args_may_be_a_namespace(t5, tmp_path):
    checkpoint = build_student_checkpoint(t5)
    torch.save(checkpoint | {"args": argparse.Namespace(**checkpoint["args"])}, tmp_path / "student.pth")
    run_cli(*build_student_import_command(tmp_path))
    assert_scores_match(tmp_path / "student", ReferenceStudent(t5, checkpoint), [["item4", "item9"]])


def test_sid_mlp_pp_scores_match_the_reference(t5, tmp_path):
    checkpoint = build_student_checkpoint(t5) | {"model_type": "SID-MLP++"}
    encoder = perturb_parameters(ExternalMlpEncoder())
    torch.save(checkpoint, tmp_path / "student.pth")
    torch.save(encoder.state_dict(), tmp_path / "encoder.pth")

    result = run_cli(*build_student_import_command(tmp_path), "--encoder", tmp_path / "encoder.pth", "--json").json()
    assert result["model"] == "sid-mlp-pp"
    histories = [["item4", "item9"], [], ["item1"] * 20]
    assert_scores_match(tmp_path / "student", ReferenceStudent(t5, checkpoint, mlp_encoder=encoder), histories)


@pytest.mark.parametrize(
    ("build_contents", "expected_message"),
    [
        (lambda _: build_student_checkpoint(build_external_t5(seed=1)), "was not distilled from"),
        (lambda t5: build_student_checkpoint(t5) | {"model_type": "SID-MLP++"}, "Pass that file as --encoder"),
        (lambda t5: build_student_checkpoint(t5) | {"model_type": "GRU"}, "has the model_type 'GRU'"),
        (lambda t5: build_student_checkpoint(t5) | {"args": {}}, "lack num_heads"),
        (lambda t5: build_student_checkpoint(t5) | {"args": {"num_heads": 5}}, "5 heads do not divide"),
        (build_teacher_state_dict, "is not a student"),
    ],
)
def test_invalid_student_is_rejected(t5, tmp_path, build_contents, expected_message):
    torch.save(build_contents(t5), tmp_path / "student.pth")
    assert expected_message in run_cli_expecting_error(*build_student_import_command(tmp_path))
