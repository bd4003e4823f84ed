"""Back ends are found by name, which no type checker follows."""

import importlib
import inspect
from typing import Any, Protocol

import pytest

from fastopt_kernels import selfcheck
from tests.support.optional import need


@pytest.mark.parametrize("folder", ["generic", "cpu", "cuda"])
@pytest.mark.parametrize("family", selfcheck.families())
def test_every_back_end_has_its_protocols_signatures(family, folder):
    interface = importlib.import_module(f"fastopt_kernels.interface.{family}")
    (protocol,) = [v for v in vars(interface).values() if Protocol in getattr(v, "__bases__", ())]
    kernels = need(f"fastopt_kernels.{folder}.{family}")
    operations = [name for name in vars(protocol) if not name.startswith("_")]
    assert operations
    for name in operations:
        stated = inspect.signature(getattr(protocol, name), eval_str=True)
        found = inspect.signature(getattr(kernels, name), eval_str=True)
        parameters = list(stated.parameters.values())[1:]
        found.bind(*parameters)  # Any further ones must be optional.
        for wanted, given in zip(parameters, found.parameters.values(), strict=False):
            assert given in (wanted, wanted.replace(annotation=Any)), name
        assert found.return_annotation == stated.return_annotation, name
