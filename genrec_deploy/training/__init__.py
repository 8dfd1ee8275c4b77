"""The training loop that every model family shares, with its optimizer, resume state and data parallelism."""
