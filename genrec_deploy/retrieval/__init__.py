"""Generative retrieval: TIGER and language-model teachers, and the Sid-Mlp and Sid-Mlp++ students."""
