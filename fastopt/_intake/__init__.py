"""Array intake: the one place where callers' arrays are checked, viewed and converted."""

from fastopt._intake.bfloat16 import as_tensor
from fastopt._intake.call import FLOATS, Call, lies_like
from fastopt._intake.packing import Packing
from fastopt._intake.plain import are_plain, are_plain_on_device, as_plain_bfloat16, plain_leaves
from fastopt._intake.repeated import RepeatedInputs, pick, suits_dense_kernel
from fastopt._intake.snapshot import Snapshot
from fastopt._intake.trees import Tree
from fastopt._intake.views import is_array, is_plain, is_tensor, mark_changed, on_host

__all__ = [
    "FLOATS",
    "Call",
    "Packing",
    "RepeatedInputs",
    "Snapshot",
    "Tree",
    "are_plain",
    "are_plain_on_device",
    "as_plain_bfloat16",
    "as_tensor",
    "is_array",
    "is_plain",
    "is_tensor",
    "lies_like",
    "mark_changed",
    "on_host",
    "pick",
    "plain_leaves",
    "suits_dense_kernel",
]
