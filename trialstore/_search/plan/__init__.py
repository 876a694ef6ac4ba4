"""Which trial runs next, and how far: the coordinator, the scheduler and the budgets."""
