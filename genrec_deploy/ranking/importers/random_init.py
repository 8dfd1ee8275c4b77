"""Creates a ranker checkpoint with random weights, for the `init` command."""

from pathlib import Path

import torch

from genrec_deploy.artifacts.writer import ArtifactWriter
from genrec_deploy.ranking.checkpoint import write_model
from genrec_deploy.ranking.config import RankingConfig
from genrec_deploy.ranking.importers.feature_description import build_synthetic_tables
from genrec_deploy.ranking.modeling.sort import Sort, SortNetwork
from genrec_deploy.ranking.presets import read_ranker_preset

ROUTER_BIAS_STD = 0.01
NORM_GAIN_STD = 0.1


@torch.no_grad()
def init_random_ranker(preset_name: str, output: ArtifactWriter, max_history: int | None = None, seed: int = 0) -> None:
    """Write a checkpoint of the preset with synthetic tables and random weights. It seeds torch's global generator."""
    preset = read_ranker_preset(preset_name, max_history)
    output.check_destination("checkpoint")
    tables = build_synthetic_tables()
    torch.manual_seed(seed)
    model = Sort(RankingConfig(sort=preset.model, inputs=tables.schema))
    _randomize_trivial_weights(model.network)
    origin = {"preset": Path(preset_name).name, "random": True, "seed": seed}
    write_model(model, tables, origin, output)


def _randomize_trivial_weights(network: SortNetwork) -> None:
    """Redraw the weights whose initial values would hide an export fault from `verify`.

    At the start of training, norm gains are 1, routing biases are 0, and the head gives nearly equal scores.
    """
    for name, weight in network.state_dict().items():
        if name.endswith("router.bias"):
            weight.normal_(std=ROUTER_BIAS_STD)
        elif name.startswith("head") and weight.ndim == 2:
            weight.normal_(std=(2 / weight.shape[1]) ** 0.5)  # He initialization
        elif name.endswith("weight") and weight.ndim == 1:
            weight.normal_(1, NORM_GAIN_STD)
