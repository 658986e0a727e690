"""A `Plan` as text, JSON or a page."""
