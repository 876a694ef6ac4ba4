"""Where a store keeps its files. `base` is the interface, and `addresses` picks the back end."""
