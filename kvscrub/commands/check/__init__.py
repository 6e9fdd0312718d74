"""`kvscrub check`: the same experiment on a real engine, without and with the plugin."""
