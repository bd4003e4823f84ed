"""The arithmetic behind fastopt. Private: it trusts its arguments and may change at any time."""
