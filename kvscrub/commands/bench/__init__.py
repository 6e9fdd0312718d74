"""`kvscrub bench`: kvscrub's cost beside its peers', in one run."""
