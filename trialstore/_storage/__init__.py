"""Named states and metadata, over a folder on disk or in memory."""
