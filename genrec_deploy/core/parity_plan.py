"""The requests that the parity check runs, and how much of a model they cover."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from genrec_deploy.core.schema import Json


@dataclass(frozen=True)
class ParityCase:
    """One call of `predict`. The field names are keys of the replay file.

    Attributes:
        name: The case's name in reports.
        requests: The batch to predict.
        options: Settings that the family applies to this case, such as keyword options of `predict`.
        first_row: The number by which reports cite the first request.
        probe_each_request: In reduced precision, whether to make one call for each request, because probes expose
            only the first request of a batch.
    """

    name: str
    requests: list[Json]
    options: Json = field(default_factory=dict)
    first_row: int = 1
    probe_each_request: bool = False


@dataclass(frozen=True)
class Coverage:
    """How many of a model's table rows, heads or experts the parity check reaches. The field names are report keys."""

    name: str
    covered: int
    total: int
    method: Literal["generated requests", "direct comparison"] = "generated requests"


@dataclass(frozen=True)
class ParityPlan:
    """The generated cases of one parity check, the coverage that they achieve, and the model's own real requests."""

    cases: list[ParityCase]
    coverage: list[Coverage] = field(default_factory=list)
    data_cases: list[ParityCase] = field(default_factory=list)


# A stage's name -> (the bundle's values, eager's values), in execution order.
IntermediateOutputs = dict[str, tuple[np.ndarray, np.ndarray]]
