"""What runs: plans, models, tensors, executors and streams."""
