"""How the groups and state of other packages translate. None of the packages is imported."""
