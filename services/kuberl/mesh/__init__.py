"""What every service shares: identity, serving, clients and membership."""
