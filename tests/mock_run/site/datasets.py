"""The mock trainer reads no data, so its plans need not spend a second importing `datasets`."""

raise ImportError("mock runs have no `datasets`")
