"""`kvscrub check URL`, which tests a running deployment's cache through its OpenAI API."""
