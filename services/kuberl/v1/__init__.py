"""Stubs generated from proto/kuberl/v1 by `make generate`."""
