"""What the launcher and its ranks agree on. Every process of a run loads some of it, so it uses no library."""
