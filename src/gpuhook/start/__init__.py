"""What a runtime's call does: the steps of the hook, the shim and the CDI hook."""
