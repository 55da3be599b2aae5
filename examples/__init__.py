"""Small, complete programs. Run each from the repository's root with `python -m examples.NAME`."""
