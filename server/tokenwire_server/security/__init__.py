"""Who may call: TLS and bearer tokens, both from files that may change while we run."""
