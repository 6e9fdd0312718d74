"""The `kvscrub` command, and all that only it uses. No server imports this package."""
