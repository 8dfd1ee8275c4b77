"""The parity check: whether a bundle computes the same function as its checkpoint. docs/verify.md has the limits.

In fp32, the bundle and eager PyTorch run the same cases, and their final scores are compared.

In reduced precision, accumulated rounding would hide a fault in the final scores, so each sublayer is checked alone.
The bundle's graphs have extra outputs, called probes. Two PyTorch references continue from the bundle's value at each
probe (teacher forcing): one in fp32, and one that rounds as the bundle does. The distance between the references is
that sublayer's rounding error, and the bundle's error must be within a fixed multiple of it.

This package, which has no knowledge of any family:

    check.py        `check_parity`, the entry point: selects the method by precision, and builds the `ParityGate`
    fp32.py         compares the final scores, and locates the first stage at which a failing request diverges
    rounding.py     compares each probe with the two references, and sets the limits
    reference.py    the runners that record a bundle's probes, and that follow them in PyTorch
    outcome.py      `ParityOutcome`, which both methods return
    replay.py       saves a failing batch, and reads it for `--replay`

The types and hooks that the families share with it, in core/:

    parity_plan.py     `ParityCase`, `ParityPlan` and `Coverage`: the requests to run, and what they reach
    parity_result.py   `ParityResult` and `Tolerance`: the errors of some responses, and the limits on them
    probes.py          `probe_state` and `select_top_k`, which models call, and the wrapper that exports their values

Each family's part of `core.family.VerificationProtocol`, in retrieval/evaluation/ and ranking/evaluation/:

    parity_cases.py     generates the edge cases
    coverage.py         generates the cases that reach every token or expert
    comparison.py       compares two models' responses, allowing for near-ties
    golden_outputs.py   the stored responses of the smoke test, which `check_parity` also runs
"""
