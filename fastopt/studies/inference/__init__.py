"""From sums of samples to estimates, intervals and tests."""
