"""Models in the hub's folder format, which several engines load."""
