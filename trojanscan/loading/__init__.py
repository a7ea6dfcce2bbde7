"""Files in, a model that takes [0, 1] pixels and its examples out. Nothing in a model file runs as code."""
