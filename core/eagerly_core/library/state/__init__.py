"""Variables, and the optimizer steps that update them."""
