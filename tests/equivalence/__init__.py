"""Training with and without each kind of safe correction, on the real stack."""
