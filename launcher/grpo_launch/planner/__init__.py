"""Devices, and the search for the smallest safe change that fits."""
