"""`make soak`: overload a server, and see whether ordinary calls are harmed."""
