"""Usage and collection: `scan` looks, `policy` chooses, `collect` deletes and `usage` counts."""
