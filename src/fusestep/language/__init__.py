"""What to compute: a rule and its options become one graph, which is cut into stages. Nothing here knows a device."""
