"""The NRI plugin: it gives the engine a container's nodes, and our hook, which stays the judge."""

LAST_USE = "nri-used.json"  # when an answer last named the hook, by the monotonic clock
