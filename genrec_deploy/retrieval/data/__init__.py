"""The token vocabulary, model inputs, data splits and synthetic data of the retrieval models."""
