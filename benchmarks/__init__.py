"""Benchmarks of speed, quality and cost. `python -m benchmarks` measures the tables of docs/benchmarks.md.

`compare`, `gpu`, `ranking`, `retrieval` and `server` are separate programs, run as `python -m benchmarks.NAME`.
They need no external data.
"""
