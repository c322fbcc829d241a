"""`kuberl import verl`."""
