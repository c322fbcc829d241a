"""A rollout replica: token ids in; token ids, log-probabilities and their version out."""
