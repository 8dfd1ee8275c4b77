"""Traces a user's module, and derives the module that targets compile."""
