"""From a checkpoint and its adapters to a model on its device."""
