"""The launchers of a job on several machines: how they meet, agree on one recipe, and end together."""
