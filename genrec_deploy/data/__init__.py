"""Readers for interaction logs, impression tables and requests, and the array types that hold their contents."""
