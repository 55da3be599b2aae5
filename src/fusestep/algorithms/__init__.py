"""One file for each algorithm: its rule, beside its class. No rule names a device or a dtype."""
