"""The types and errors that all layers share. Nothing here knows of a protocol."""
