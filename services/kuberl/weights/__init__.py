"""A version of the weights as bytes, and the ways to move them."""
