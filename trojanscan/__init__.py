"""Finds backdoors in image classifiers."""
