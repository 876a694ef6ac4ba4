"""Let a fork keep the settings that it was built with."""
