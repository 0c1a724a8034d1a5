"""The gRPC edge: listeners, RPC handlers, response messages and statuses."""
