"""Loading transformers models, and running them on packed sequences."""
