"""Keeping a node right while its containers run: repairs, the watcher, and CDI specs."""
