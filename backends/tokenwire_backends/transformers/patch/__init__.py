"""All changes to how transformers' own code runs. They turn its calls into our operators."""
