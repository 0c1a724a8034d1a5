"""The OpenAI and Anthropic APIs, as a translation onto the same service as gRPC's."""
