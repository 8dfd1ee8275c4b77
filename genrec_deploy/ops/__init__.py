"""Operators that models call and targets lower: a reference implementation of each, and its faster equivalents."""
