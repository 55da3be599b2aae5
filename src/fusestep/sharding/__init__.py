"""Where the shards of a tensor are, and how ranks combine and exchange them."""
