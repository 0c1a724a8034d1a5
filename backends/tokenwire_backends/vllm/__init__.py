"""A thin adapter over vLLM's async engine, which brings its own scheduler and sampler."""
