"""Find and read a model's files, and measure the host that will hold it."""
