"""The `backend` fixture."""
