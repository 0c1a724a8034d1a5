"""Images on transformers: the processor, the encoder, and their results in a packed step."""
