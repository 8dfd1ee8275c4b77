"""The sections of `python -m benchmarks`. Each is a function that takes a `Workspace` and returns a table's rows."""
