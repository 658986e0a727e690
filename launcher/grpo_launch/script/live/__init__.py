"""A job and its facts from the objects that a script hands to `GRPOTrainer`. They are read, never changed."""
