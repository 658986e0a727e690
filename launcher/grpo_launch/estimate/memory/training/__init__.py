"""The terms behind `estimate.memory.trainer`: one for each allocation in upstream's source."""
