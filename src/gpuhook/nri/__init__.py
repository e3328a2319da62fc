"""The NRI plugin: it gives the engine a container's nodes, and our hook, which stays the judge."""
