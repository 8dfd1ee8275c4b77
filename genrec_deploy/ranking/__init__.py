"""Ranking: SORT scores a request's candidates from its history and profile."""
