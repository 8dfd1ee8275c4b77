"""Request validation, and the eager and compiled predictors. Only the eager one imports torch."""
