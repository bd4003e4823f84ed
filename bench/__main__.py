"""`python -m bench`, from a checkout. A machine with a card may have no way to install it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    here = Path(__file__).resolve().parent
    sys.path[1:1] = [str(here), str(here.parent / "kernels")]

    from fastopt_bench.cli import main

    sys.exit(main())
