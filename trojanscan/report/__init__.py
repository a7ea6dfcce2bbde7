"""A verdict as text, a table of scores or a page."""
