"""From what a container asks to what it is to receive. Nothing here changes anything."""
