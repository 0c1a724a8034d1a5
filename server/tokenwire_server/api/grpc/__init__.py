"""The gRPC API: listeners, handlers, protobuf conversion, statuses, health and bearer tokens."""
