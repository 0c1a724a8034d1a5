"""Turn the calls of a model's own code into those of our operators."""
