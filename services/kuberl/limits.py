"""Bounds on input, far above real use. docs/running.md states them."""

MANIFEST_BYTES = 1 << 20
MANIFEST_VALUES = 100_000  # keys, items and values
ROW_BYTES = 16 << 20  # as JSON
MESSAGE_CHARACTERS = 4_000_000
NESTING = 50  # of a manifest, and of a row
REQUEST_BYTES = 16 << 20  # to the agents' endpoint
