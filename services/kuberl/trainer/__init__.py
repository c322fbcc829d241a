"""The trainer: batch in, optimiser step, shards out."""
