"""Worker processes, and the cache of what they convert."""
