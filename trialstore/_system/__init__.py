"""Atomic files, locks, leases and signals: what the operating system has to guarantee."""
