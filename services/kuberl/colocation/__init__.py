"""Trainer and replicas that take turns on the same GPUs."""
