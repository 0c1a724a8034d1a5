"""Tokenwire beside its peers, in alternating runs on one machine: `make bench`."""
