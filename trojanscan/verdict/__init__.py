"""From evidence to features, and from features to a probability and a suspect class."""
