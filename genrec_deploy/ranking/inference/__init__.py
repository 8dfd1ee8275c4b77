"""Request handling, and the eager and compiled backends. Only the eager backend imports torch."""
