"""The process: its command, its loading of the model, its life cycle and its watchdog."""
