"""Residual quantization: an encoder, which is the identity in RQ-KMeans, then the nearest centroid of each codebook."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genrec_deploy.core.logging import track_progress

CHUNK_SIZE = 16_384  # the items that are processed at a time
MAX_CLUSTER_IMBALANCE = 8  # the largest cluster's size over the mean size, above which spherical k-means is tried
MAX_KMEANS_ITERATIONS = 50


def build_mlp(widths: list[int]) -> nn.Sequential:
    """Return linear layers from each of `widths` to the next, with SiLU between them. One width gives the identity."""
    layers: list[nn.Module] = []
    for input_width, output_width in pairwise(widths):
        layers += [nn.Linear(input_width, output_width), nn.SiLU()]
    return nn.Sequential(*layers[:-1])


class ResidualQuantizer(nn.Module):
    """Maps an embedding to one code per level. Each level quantizes the residual of the previous levels."""

    mean: Tensor
    scale: Tensor

    def __init__(self, widths: list[int], level_count: int, codebook_size: int) -> None:
        """`widths` is the embedding width, then the output width of each encoder layer."""
        super().__init__()
        self.encoder = build_mlp(widths)
        self.codebooks = nn.Parameter(torch.zeros(level_count, codebook_size, widths[-1]))
        self.register_buffer("mean", torch.zeros(widths[0]))
        self.register_buffer("scale", torch.ones(()))  # one scalar for all axes preserves the embeddings' geometry

    def standardize_vectors(self, vectors: np.ndarray) -> Tensor:
        """Return `vectors`, of shape `(items, width)`, centered and scaled, in fp32 on the quantizer's device."""
        x = torch.from_numpy(np.array(vectors, np.float32)).to(self.mean.device)
        return (x - self.mean) / self.scale

    def quantize_latents(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize the encoder's outputs, of shape `(items, latent width)`.

        Returns:
            The codes `(items, levels)`, and their centroids `(items, levels, latent width)`. Gradients flow from the
            centroids to the codebooks, and not to `latents`.
        """
        residuals = latents.detach().float()
        codes = []
        centroids = []
        for codebook in self.codebooks:
            level_codes = torch.cdist(residuals, codebook.detach()).argmin(1)
            level_centroids = codebook[level_codes]
            residuals = residuals - level_centroids.detach()
            codes.append(level_codes)
            centroids.append(level_centroids)
        return torch.stack(codes, 1), torch.stack(centroids, 1)

    @torch.no_grad()
    def compute_codes(self, vectors: np.ndarray) -> np.ndarray:
        """Return the codes `(items, levels)` of unstandardized embeddings `(items, width)`."""
        code_chunks = []
        for start in track_progress(range(0, len(vectors), CHUNK_SIZE), "codes"):
            latents = self.encoder(self.standardize_vectors(vectors[start : start + CHUNK_SIZE]))
            codes, _ = self.quantize_latents(latents)
            code_chunks.append(codes.cpu().numpy())
        return np.vstack(code_chunks)

    @torch.no_grad()
    def fit_codebooks(self, x: Tensor, seed: int) -> None:
        """Set each codebook to the k-means centroids of its level's residuals, for standardized embeddings `x`."""
        residuals = self.encoder(x).float().cpu().numpy()
        for codebook in self.codebooks:
            centroids, codes = _cluster_points(residuals, len(codebook), seed)
            codebook.copy_(torch.from_numpy(centroids))
            residuals = residuals - centroids[codes]


def _cluster_points(points: np.ndarray, cluster_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the k-means centroids `(cluster_count, width)`, and the index of each point's nearest centroid.

    In high dimensions, k-means can put one centroid near the origin, where it is the nearest to most points, and fit
    each other centroid to a single point. Centroids of equal norm cannot degenerate in this way. So if the clusters
    are imbalanced, spherical k-means is tried, and is used if its largest cluster is less than half as large.
    """
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances_argmin
    from sklearn.preprocessing import normalize

    def fit_kmeans(samples: np.ndarray, init: str) -> Any:
        kmeans = KMeans(cluster_count, init=init, n_init=1, max_iter=MAX_KMEANS_ITERATIONS, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # it warns if there are fewer distinct points than clusters
            return kmeans.fit(samples)

    euclidean = fit_kmeans(points, "k-means++")
    max_cluster_size = np.bincount(euclidean.labels_).max()
    if max_cluster_size > MAX_CLUSTER_IMBALANCE * len(points) / cluster_count:
        spherical = fit_kmeans(normalize(points), "random")
        directions = normalize(spherical.cluster_centers_)
        codes = pairwise_distances_argmin(points, directions)
        if np.bincount(codes).max() < max_cluster_size / 2:
            mean_projection = (points * directions[codes]).sum(1).mean()
            return directions * mean_projection, codes
    return euclidean.cluster_centers_, euclidean.labels_
