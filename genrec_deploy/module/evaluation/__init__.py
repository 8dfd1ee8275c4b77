"""Generated requests, golden outputs, and the comparison of responses."""
