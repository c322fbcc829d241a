"""The coordinator: draws rows, runs episodes, keeps the ledger and writes the journal."""
