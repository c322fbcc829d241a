"""How the ranks divide a model and its tokens."""
