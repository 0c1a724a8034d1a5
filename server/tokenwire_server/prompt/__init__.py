"""From text or a conversation to the token ids of a prompt."""
