"""From samples' totals to estimates, intervals and tests."""
