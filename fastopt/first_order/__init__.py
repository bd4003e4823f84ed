"""First-order update rules, and optimizers that hold their state."""
