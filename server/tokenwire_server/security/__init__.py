"""Who may call, and which tenant a caller is. The files that say so may change while we run."""
