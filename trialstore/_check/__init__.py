"""Train an objective straight and with pauses, and compare."""
