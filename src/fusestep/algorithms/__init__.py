"""One file for each algorithm: its rule, beside its class. None names a device or a dtype."""
