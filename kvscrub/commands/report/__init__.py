"""`kvscrub report`: every command that tests this machine, and one file with the results."""
