"""The sandbox role: it runs model-written code, confined."""
