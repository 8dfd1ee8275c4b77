"""Item tables and their updates."""
