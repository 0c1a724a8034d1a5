"""The Tokenwire server: the gRPC edge, and every stage between a request and a backend."""
