"""Bounds on input, far above real use. docs/running.md states them."""

MANIFEST_BYTES = 1 << 20
MANIFEST_VALUES = 100_000  # keys, items and values
ROW_BYTES = 16 << 20  # as JSON
MESSAGE_CHARACTERS = 4_000_000
IMAGE_BYTES = 16 << 20
IMAGE_PIXELS = 1 << 26  # 8192 by 8192
EPISODE_IMAGE_BYTES = 40 << 20  # all go in one message to a replica
NESTING = 50  # of a manifest, and of a row
REQUEST_BYTES = 16 << 20  # to the agents' endpoint
