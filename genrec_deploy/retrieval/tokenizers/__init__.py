"""Semantic IDs from item embeddings or item text."""
