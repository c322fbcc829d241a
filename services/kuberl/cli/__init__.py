"""The kuberl command and the local launcher."""
