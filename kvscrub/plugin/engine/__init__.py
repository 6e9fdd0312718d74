"""What runs in the engine core's process, beside the scheduler and the block pool."""
