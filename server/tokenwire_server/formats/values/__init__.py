"""Write a schema's graph as rules of a grammar, in JSON's, Python's or Gemma's notation.

The rules allow each usual way to write a valid value, so that they do not steer a model away from
the answer that it would give without them.
"""
