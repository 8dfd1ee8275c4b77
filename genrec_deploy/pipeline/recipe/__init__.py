"""Recipes: their schema, their cached steps and their releases."""
