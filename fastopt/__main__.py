"""`python -m fastopt`, which is the `fastopt` command."""

from fastopt.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
