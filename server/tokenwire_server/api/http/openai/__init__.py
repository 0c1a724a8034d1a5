"""OpenAI's three ways to generate: completions, chat completions and responses."""
