"""The terms behind `memory.trainer`: one for each allocation in upstream's source."""
