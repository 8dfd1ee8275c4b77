"""Quality metrics, parity cases, and the comparison of responses."""
