"""Checks that a bundle computes the same function as its checkpoint, ranks as well, and is fast enough.

    runner.py        `verify_bundles`, which runs the checks in order; options.py has its options
    parity/          the bundle's outputs against its checkpoint's
    quality.py       its metrics on held-out data against its checkpoint's and a trivial baseline's
    latency.py       its speed against eager PyTorch, measured by timing.py, concurrency.py and memory.py
    baseline.py      its speed and quality against a previous bundle
    leaderboard.py   the fastest of several bundles
    schema.py        the typed result
    reports/         the result as terminal text, JSON, JUnit XML, Markdown and HTML

docs/verify.md describes each check.
"""
