"""The real training stack on a machine without GPUs: stand-ins for the hardware, a tiny model, and a place to run."""
