"""The result that the fp32 comparison and the reduced-precision comparison have in common."""

from dataclasses import dataclass, field

from genrec_deploy.core.parity_plan import ParityCase
from genrec_deploy.core.parity_result import ParityResult, Tolerance
from genrec_deploy.verify.schema import ProbeCheck, StageComparison


@dataclass(frozen=True)
class ParityOutcome:
    """The result of comparing a bundle with eager on all cases.

    Attributes:
        tolerance: The limits on the final scores.
        failures: One message for each failure.
        score_comparison: The errors of the final scores, merged over the cases.
        failed_case: The case to save for `--replay`.
        first_failed_stage: The first stage or probe at which the models diverge.
        stages: After a failure in fp32, the intermediate values of one request of `failed_case`.
        probes: In reduced precision, one check for each probe.
    """

    tolerance: Tolerance
    failures: list[str]
    score_comparison: ParityResult = field(default_factory=ParityResult)
    failed_case: ParityCase | None = None
    first_failed_stage: str | None = None
    stages: list[StageComparison] = field(default_factory=list)
    probes: list[ProbeCheck] = field(default_factory=list)
