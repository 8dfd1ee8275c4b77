"""Trains an RQ-VAE: an autoencoder whose latent vector is quantized to the sum of one centroid per level."""

import math
from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from genrec_deploy.core.logging import suppress_logging
from genrec_deploy.data.ragged import make_length_batches
from genrec_deploy.ops.precision import disable_autocast
from genrec_deploy.retrieval.tokenizers.quantizer import ResidualQuantizer, build_mlp
from genrec_deploy.training.config import RunOptions, TrainingConfig
from genrec_deploy.training.task import Task
from genrec_deploy.training.trainer import train_module

ENCODER_WIDTHS = [512, 256, 128, 32]  # as in the TIGER paper
COMMITMENT_WEIGHT = 0.25  # as in the TIGER paper
BATCH_SIZE = 512
STEPS_PER_STAGE = 2000  # rounded up to a number of epochs
MAX_EPOCHS = 300  # per stage
AUTOENCODER_LEARNING_RATE = 2e-3
QUANTIZED_LEARNING_RATE = 5e-4


@dataclass(frozen=True)
class EmbeddingSamples:
    """The training samples of an RQ-VAE."""

    embeddings: Tensor  # (items, width), standardized

    def make_batches(self, size: int, random: np.random.Generator) -> list[np.ndarray]:
        """Return one epoch of shuffled row indices, in batches of at most `size`."""
        return make_length_batches(np.zeros(len(self.embeddings)), size, random)


@dataclass
class ReconstructionTask(Task):
    """The reconstruction loss. With `is_quantized`, the codebook and commitment losses are added."""

    quantizer: ResidualQuantizer
    decoder: nn.Module
    samples: EmbeddingSamples
    is_quantized: bool

    def compute_loss(self, batch: np.ndarray) -> Tensor:
        x = self.samples.embeddings[batch]
        latents = self.quantizer.encoder(x).float()
        if not self.is_quantized:
            return F.mse_loss(self.decoder(latents).float(), x)

        with disable_autocast(latents):
            _, centroids = self.quantizer.quantize_latents(latents)
        residuals = latents[:, None] - (centroids.cumsum(1) - centroids).detach()  # the input of each level
        codebook_loss = F.mse_loss(centroids, residuals.detach())
        commitment_loss = F.mse_loss(residuals, centroids.detach())
        quantization_loss = codebook_loss + COMMITMENT_WEIGHT * commitment_loss
        quantized_latents = latents + (centroids.sum(1) - latents).detach()  # the straight-through estimator
        return F.mse_loss(self.decoder(quantized_latents).float(), x) + quantization_loss


def train_rq_vae(quantizer: ResidualQuantizer, x: Tensor, run: RunOptions) -> None:
    """Train the encoder and the codebooks of `quantizer` in place, on standardized embeddings `(items, width)`.

    The first stage trains the autoencoder without quantization, so that k-means initializes every centroid from
    converged latent vectors. The second stage trains with quantization. The decoder is discarded.
    """
    decoder = build_mlp([*reversed(ENCODER_WIDTHS), x.shape[1]]).to(x.device)
    samples = EmbeddingSamples(x)
    _train_stage(ReconstructionTask(quantizer, decoder, samples, is_quantized=False), AUTOENCODER_LEARNING_RATE, run)
    quantizer.fit_codebooks(x, run.seed)
    _train_stage(ReconstructionTask(quantizer, decoder, samples, is_quantized=True), QUANTIZED_LEARNING_RATE, run)


def _train_stage(task: ReconstructionTask, learning_rate: float, run: RunOptions) -> None:
    """Train the task's quantizer and decoder, without validation or log output."""
    steps_per_epoch = math.ceil(len(task.samples.embeddings) / BATCH_SIZE)
    epochs = min(math.ceil(STEPS_PER_STAGE / steps_per_epoch), MAX_EPOCHS)
    config = TrainingConfig(epochs=epochs, batch_size=BATCH_SIZE, learning_rate=learning_rate, weight_decay=0)
    with suppress_logging():
        train_module(nn.ModuleList([task.quantizer, task.decoder]), task, None, config, run)
