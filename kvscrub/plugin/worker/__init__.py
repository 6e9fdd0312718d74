"""What runs in each worker's process. Start with `patches.py` and `step.py`."""
