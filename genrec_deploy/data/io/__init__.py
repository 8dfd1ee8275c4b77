"""Readers for CSV, Parquet and JSON files, and for their timestamps."""
