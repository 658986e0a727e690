"""How long a run takes, from its work and its hardware: (Job, Facts) -> seconds by phase."""
