"""The `evaluate` command."""

from typing import Annotated, Literal

from typer import Option

from genrec_deploy.cli import options
from genrec_deploy.cli.output import print_result


def run_command(
    model: options.ModelPath,
    data: options.Data,
    split: Annotated[Literal["test", "validation"], Option(help="The held-out split to measure on.")] = "test",
    sample: Annotated[int | None, Option(min=1, help="Maximum requests, as a seeded sample.  [default: all]")] = None,
    beam: options.Beam = None,
    exclude_seen: options.ExcludeSeen = False,
    boosted_trees: Annotated[
        bool, Option("--boosted-trees", help="Also train and measure boosted trees on a ranker's columns.")
    ] = False,
    threads: options.Threads = None,
    device: options.ModelDevice = None,
    columns: options.Columns = None,
    time_format: options.TimeFormat = None,
    split_at: options.SplitAt = None,
    encoding: options.Encoding = None,
    as_json: options.AsJson = False,
) -> None:
    """Measure Recall and NDCG against popularity and co-visitation, or a ranker's AUC against the item rate."""
    from genrec_deploy import api
    from genrec_deploy.runtime.registry import get_family

    result = api.evaluate_model(
        model,
        data=data,
        split=split,
        sample=sample,
        beam=beam,
        exclude_seen=exclude_seen,
        boosted_trees=boosted_trees,
        threads=threads,
        device=device,
        columns=options.parse_columns(columns),
        time_format=time_format,
        split_at=split_at,
        encoding=encoding,
    )
    print_result(result.metrics, get_family(result.family).evaluation.tabulate_evaluation(result.metrics), as_json)
