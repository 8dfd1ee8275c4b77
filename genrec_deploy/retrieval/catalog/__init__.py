"""The catalog of items and semantic IDs: its file formats, its prefix trie, and its updates."""
