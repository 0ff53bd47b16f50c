"""Building a transformers model over vramp's weights."""
