"""The two files that all of an experiment's workers append to: its change log and its journal."""
