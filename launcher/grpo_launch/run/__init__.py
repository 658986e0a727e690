"""A `Plan` as processes: starting, supervising and recording them."""
