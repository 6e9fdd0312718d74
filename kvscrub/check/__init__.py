"""`kvscrub check`. Nothing in this package is ever imported by a server."""
