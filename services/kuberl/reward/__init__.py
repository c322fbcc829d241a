"""The reward service: scores episodes in worker processes that can be killed."""
