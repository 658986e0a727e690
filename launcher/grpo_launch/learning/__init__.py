"""Is it learning? A trainer's metrics, from a run or from a log, to findings and a summary. Nothing here does I/O."""
