"""From a request's constraint and `tool_choice` to one grammar for the whole answer."""
