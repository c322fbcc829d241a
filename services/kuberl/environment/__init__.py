"""The environment role: it hosts users' tools, environments and agents."""
