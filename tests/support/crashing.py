"""A yield loop that ends its process. It imports nothing, so that its server starts quickly."""

import os


def generate(prompt, **options):
    os._exit(1)
    yield prompt
