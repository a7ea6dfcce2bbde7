"""Many models: layout, cache, executor, metrics."""
