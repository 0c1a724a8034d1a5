"""Stubs generated from `proto/tokenwire/v1/generation.proto` by `make stubs`."""
