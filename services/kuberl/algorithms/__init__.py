"""Advantages, losses and schedules, as pure functions."""
