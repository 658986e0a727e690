"""Staying with the processes of a run until the last one is gone."""
