"""The broadcast service: holds the newest weights and brings every replica to them."""
