"""An extension that rewrites a prompt's texts and tokens."""

_EMPTY_TURN = [1, 4093, 198, 2, 198]  # These are the ids of a user's empty message.


class Editor:
    def on_input(self, text, role):
        self.cuts = getattr(self, "cuts", False) or text == "Cut"
        return text.upper()

    def on_tokens(self, ids):
        return ids[:10] + ids[11:] if self.cuts else _EMPTY_TURN + ids
