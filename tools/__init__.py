"""The tools that the Makefile runs. None of them is installed with Tokenwire."""
