"""From a model and its examples to evidence. One file a signal, listed in registry.py."""
