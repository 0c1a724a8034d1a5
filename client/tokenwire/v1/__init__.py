"""Stubs generated from `proto/tokenwire/v1/` by `make stubs`."""
