"""All that is known of how models write tool calls and reasoning.

A format is data, in `registry`. The same description detects it in a chat template, writes a call
into a history, parses an answer and makes a grammar.
"""
