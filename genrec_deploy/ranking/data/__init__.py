"""Model inputs, data splits and synthetic data."""
