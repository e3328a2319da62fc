"""Host facts in, plan entries out. Nothing here changes a container."""
