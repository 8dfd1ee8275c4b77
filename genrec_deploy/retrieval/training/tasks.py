"""The loss functions of retrieval models, with their FLOP counts.

A linear layer costs 2 FLOPs per weight and token in the forward pass, and as many again for each of its two gradients.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core import devices
from genrec_deploy.retrieval.data.splits import Samples
from genrec_deploy.retrieval.inference.eager import to_padded_tensors
from genrec_deploy.retrieval.modeling.sid_mlp import SidMlp
from genrec_deploy.retrieval.modeling.tiger import Tiger
from genrec_deploy.retrieval.presets import DistillationConfig
from genrec_deploy.retrieval.training.teacher_cache import TeacherCache
from genrec_deploy.training.matmul_benchmark import count_linear_parameters
from genrec_deploy.training.task import Task

FLOPS_PER_MULTIPLY_ADD = 6  # the forward pass, and the gradients of both operands
FLOPS_PER_MULTIPLY_ADD_FROZEN_INPUT = 4  # the forward pass, and the gradient of the weight


@dataclass
class EncoderRegressionTask(Task):
    """The first stage of Sid-Mlp++: the mean squared error between the student's and the teacher's encoder states."""

    student: SidMlp
    samples: Samples
    teacher_cache: TeacherCache

    def count_loss_terms(self, batch: np.ndarray) -> int:
        return int(self.teacher_cache.lengths[batch].sum())

    def count_flops(self, batch: np.ndarray) -> float:
        token_count = self.count_loss_terms(batch)
        weight_count = count_linear_parameters(self.student.encoder)
        # The encoder has one MLP per level, and each token passes through only one of them.
        return FLOPS_PER_MULTIPLY_ADD * token_count * weight_count / self.student.config.vocabulary.level_count

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        tokens, valid_mask = to_padded_tensors(self.samples.build_tokens(batch), self.teacher_cache.device)
        student_states, valid_mask = self.student.encode(tokens, valid_mask)
        teacher_states, _ = self.teacher_cache.read_states(batch)
        token_errors = (student_states - teacher_states).square().mean(2)
        return (token_errors * valid_mask).sum() / self.count_loss_terms(batch)


@dataclass
class DistillationTask(Task):
    """Trains a student's read-out and heads on cached encoder states, or all of Sid-Mlp-Item.

    Each level's loss is a weighted sum of the KL divergence from the teacher's distribution and the negative
    log-likelihood of the target code. The loss is the sum over the levels.
    """

    student: SidMlp
    samples: Samples
    teacher_cache: TeacherCache
    encoder_cache: TeacherCache | None  # `teacher_cache`, or Sid-Mlp++'s own. With None, the encoder is trained too.
    config: DistillationConfig

    def __post_init__(self) -> None:
        read_out = self.student.read_out
        key_value_weights = count_linear_parameters(read_out.k, read_out.v)
        other_weights = count_linear_parameters(read_out, self.student.heads) - key_value_weights
        projection_flops = FLOPS_PER_MULTIPLY_ADD_FROZEN_INPUT * key_value_weights  # cached states need no gradient
        attention_flops = FLOPS_PER_MULTIPLY_ADD * 2 * read_out.k.out_features  # the scores and the weighted sum
        self.flops_per_token = projection_flops + attention_flops
        self.flops_per_sample = FLOPS_PER_MULTIPLY_ADD * other_weights
        if self.encoder_cache is None:
            token_weights = count_linear_parameters(self.student.encoder) + key_value_weights
            self.flops_per_token = FLOPS_PER_MULTIPLY_ADD * token_weights + attention_flops

    def count_flops(self, batch: np.ndarray) -> float:
        state_counts = self.encoder_cache.lengths[batch] if self.encoder_cache else self.samples.history_lengths[batch]
        token_count = int(state_counts.sum())
        return token_count * self.flops_per_token + len(batch) * self.flops_per_sample

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        device = self.teacher_cache.device
        codebooks = self.student.config.vocabulary.codebooks
        teacher_weight = self.config.teacher_weight
        temperature = self.config.temperature

        codes = torch.from_numpy(self.samples.get_target_codes(batch)).to(device)
        teacher_log_probs = self.teacher_cache.log_probs[batch].to(device).float().split(codebooks, 1)
        if self.encoder_cache:
            states, valid_mask = self.encoder_cache.read_states(batch)
        else:
            states, valid_mask = self.student.encode(*to_padded_tensors(self.samples.build_tokens(batch), device))
        level_losses = []
        for level, student_log_probs in enumerate(self.student.decode(states, valid_mask, codes)):
            softened_student = (student_log_probs / temperature).log_softmax(1)
            softened_teacher = (teacher_log_probs[level] / temperature).log_softmax(1)
            kl_divergence = F.kl_div(softened_student, softened_teacher, reduction="batchmean", log_target=True)
            teacher_loss = teacher_weight * temperature**2 * kl_divergence
            label_loss = (1 - teacher_weight) * F.nll_loss(student_log_probs, codes[:, level])
            level_losses.append(teacher_loss + label_loss)
        return torch.stack(level_losses).sum()


@dataclass
class NextItemTask(Task):
    """Trains a TIGER teacher on the negative log-likelihood of the next item's codes, summed over the levels."""

    teacher: Tiger
    samples: Samples
    device: devices.Device

    def __post_init__(self) -> None:
        decoder_layers = self.teacher.decoder.layers
        # The decoder's cross-attention projects keys and values once per history token, not once per level.
        key_value_weights = 0
        for layer in decoder_layers:
            key_value_weights += count_linear_parameters(layer.get_submodule("cross.k"), layer.get_submodule("cross.v"))
        self.weights_per_token = count_linear_parameters(self.teacher.encoder) + key_value_weights
        self.weights_per_level = count_linear_parameters(decoder_layers) - key_value_weights

    def count_flops(self, batch: np.ndarray) -> float:
        config = self.teacher.config
        t5 = config.t5
        assert t5
        token_counts = config.vocabulary.count_tokens(self.samples.history_lengths[batch])
        level_count = config.vocabulary.level_count
        output_weights = config.width * (config.outputs or config.vocabulary.size)
        linear_cost = token_counts * self.weights_per_token + level_count * (self.weights_per_level + output_weights)
        # Each pair of a query and a key costs one dot product for its score and one for the weighted sum.
        encoder_pairs = t5.encoder_layers * token_counts**2
        decoder_pairs = t5.decoder_layers * level_count * (token_counts + level_count / 2)
        attention_cost = 2 * (encoder_pairs + decoder_pairs) * t5.heads * t5.head_width
        return FLOPS_PER_MULTIPLY_ADD * (linear_cost + attention_cost).sum()

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        codes = torch.from_numpy(self.samples.get_target_codes(batch)).to(self.device)
        tokens, valid_mask = to_padded_tensors(self.samples.build_tokens(batch), self.device)
        states, valid_mask = self.teacher.encode(tokens, valid_mask)
        level_log_probs = self.teacher.decode(states, valid_mask, codes)
        level_losses = [F.nll_loss(log_probs, codes[:, level]) for level, log_probs in enumerate(level_log_probs)]
        return torch.stack(level_losses).sum()
