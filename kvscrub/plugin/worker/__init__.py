"""What runs in each worker's process, beside the model runner and the cache."""
