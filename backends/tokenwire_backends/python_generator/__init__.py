"""Python generators of text as a backend: your own loop, or ChatGLM's `stream_chat`."""
