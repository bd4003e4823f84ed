"""A clock that tests drive, and results made up for rendering."""

from fastopt_bench.results import CaseResult, Conditions, Results, Verdict


class FakeClock:
    """Time passes only when a trial calls `spend`."""

    shortest_sample = 2e-4

    def __init__(self):
        self.now = 0.0
        self.log = []

    def spend(self, seconds, name=None):
        self.now += seconds
        self.log.append(name)

    def settle(self):
        self.log.append("pause")

    def start(self):
        self._started = self.now

    def stop(self):
        return self.now - self._started


def case_result(case="n=1e6", ours=1e-3, operation="step", **fields):
    """fastopt beside a rival that takes 2 ms, a slow `generic`, and a limit of 0.5 ms."""
    figures = {
        "fastopt": {
            "seconds": ours,
            "spread": 0.03,
            "extra_bytes": 1500,
            "first_call_seconds": 0.25,
            "error": 3e-8,
        },
        "torch": {"seconds": 2e-3},
        "generic": {"seconds": 0.1},
        "limit": {"seconds": 5e-4},
    }
    defaults = {
        "usual_case": case,
        "bytes_moved": 28_000_000,
        "figures": figures,
        "verdicts": [Verdict("at least 1.3× torch", f"{2e-3 / ours:.2f}×", ours < 1.5e-3, True)],
    }
    return CaseResult("first_order", operation, "One step.", case, **defaults | fields)


def results_of(*cases, command="python -m bench"):
    hardware = {"processor": "Abacus", "threads": "2"}
    return Results([Conditions(command, "2026-01-01", hardware, {"numpy": "2.4"})], list(cases))
