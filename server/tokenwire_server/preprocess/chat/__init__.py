"""Turn a chat into the text of a prompt, with every part of it in there."""
