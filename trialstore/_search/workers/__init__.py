"""The processes that run a search, and each call of the objective in them."""
