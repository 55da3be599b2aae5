"""Which memory a kernel gets, and whether it is safe to touch."""
