"""Checkpoints and bundles on disk: manifests, atomic writes, tables and presets."""
