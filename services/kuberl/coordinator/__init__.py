"""The coordinator: draws rows, has episodes run, keeps the ledger and writes the journal."""
