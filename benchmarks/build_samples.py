"""Read a generated log into training samples: `python build_samples.py FAMILY LOG_DIRECTORY`.

The `logs` section measures this process's time and peak memory, so each function imports only its family's modules.
"""

import sys
from pathlib import Path

from genrec_deploy.data.source import DataSource

CODEBOOK_SIZES = (256, 256, 256, 256)
RETRIEVAL_HISTORY = 20  # as in tiger-base
RANKING_HISTORY = 128  # as in sort-small


def build_retrieval_samples(log_directory: Path) -> None:
    """Build a teacher's samples from train.csv and items.parquet."""
    from genrec_deploy.retrieval.catalog.reader import read_catalog
    from genrec_deploy.retrieval.config import RetrievalConfig
    from genrec_deploy.retrieval.data.assets import RetrievalAssets
    from genrec_deploy.retrieval.data.splits import InteractionLog
    from genrec_deploy.retrieval.data.vocabulary import Vocabulary

    config = RetrievalConfig(vocabulary=Vocabulary.from_codebooks(CODEBOOK_SIZES, RETRIEVAL_HISTORY))
    assets = RetrievalAssets(config, read_catalog(log_directory / "items.parquet"))
    InteractionLog.read(DataSource(log_directory / "train.csv"), assets).build_samples()


def build_ranking_samples(log_directory: Path) -> None:
    """Build a ranker's samples from the impression log that log.toml describes."""
    from genrec_deploy.data.impression_spec import read_impression_spec
    from genrec_deploy.data.impressions import read_impressions
    from genrec_deploy.ranking.data.encoded_log import EncodedLog
    from genrec_deploy.ranking.data.feature_fitting import fit_tables
    from genrec_deploy.ranking.data.splits import select_split
    from genrec_deploy.ranking.presets import InputConfig

    log = read_impressions(read_impression_spec(DataSource(log_directory / "log.toml")), with_test=False)
    tables, running_rates = fit_tables(log, InputConfig())
    samples = select_split(EncodedLog(log, tables, RANKING_HISTORY), "training", None, running_rates)
    _ = samples.candidate_counts  # computed on first use, which training does before its first step


SAMPLE_BUILDERS = {"retrieval": build_retrieval_samples, "ranking": build_ranking_samples}

if __name__ == "__main__":
    SAMPLE_BUILDERS[sys.argv[1]](Path(sys.argv[2]))
