"""Errors, logging, devices, schemas, and the protocols that connect model families to targets."""
