"""A study as a table, a file or a picture."""
