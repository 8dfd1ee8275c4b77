"""Training jobs, their loss functions, and warm start."""
