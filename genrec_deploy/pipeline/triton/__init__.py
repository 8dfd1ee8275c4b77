"""Triton Inference Server model repositories. client.py, model.py and requirements.txt are templates to copy out."""
