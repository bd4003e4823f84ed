"""The saved format's number, and what older files mean by leaving an entry out.

Kinds and keys are spelled out where they are saved and read, never taken from the name of a class
or an attribute. docs/state.md lists them.
"""

from typing import Any

FORMAT = 1

ADDED_LATER: dict[str, dict[Any, Any]] = {
    "minimize": {
        "noise": 0.0,
        "bounded": False,
        "open_bounds": False,
        "scaled": False,
        "leaves": None,
    },
    "LBFGS": {"history_dtype": None},
    "pairs": {"scales": None},
    "SGD": {"storage": {"moment_dtype": None, "seed": 0}},
    "Adam": {"storage": {"moment_dtype": None, "seed": 0}},
    "Adagrad": {"storage": {"moment_dtype": None, "seed": 0}},
    "studies.sums": {
        "changes": None,
        "in_float32": True,
        "step_bins": None,
        "leaf_bins": None,
    },
    "studies.point_sums": {"gradient": None, "differences": None},
    "studies.path_sums": {"reference_changes": None, "group_table": None, "lengths": None},
    "stochastic_adam": {"settings": {"batch_size": None, "leaves": None}, "state": {"data": {}}},
    "studies.measure": {"settings": {"batch_size": None, "leaves": None}, "state": {"data": {}}},
    "studies.compare": {"settings": {"batch_size": None, "leaves": None}, "state": {"data": {}}},
    "witnesses": {"summed": 1, "exact": None},
}
"""By kind, and nested as the state is: the value of each entry that the first release lacked.

Where the state has a list of dicts, one dict here serves them all.
"""
