"""What to compute: rules, formats and options become one typed graph. Nothing here knows a device."""
