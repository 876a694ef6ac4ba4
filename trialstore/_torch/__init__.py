"""Capture and restore the objects of a training run. No files here."""
