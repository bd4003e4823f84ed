"""The quick test that tensors are laid out as before, with PyTorch's private guard and without."""

import pytest

from fastopt._intake import tensor_layouts
from tests.support.optional import need

torch = need("torch")


def test_this_pytorch_has_the_guard():
    assert tensor_layouts.guards_work()


def test_a_guard_that_misses_differences_is_not_used(monkeypatch):
    monkeypatch.setattr(tensor_layouts, "_guard", lambda tensors: lambda *others: True)
    assert not tensor_layouts.guards_work.__wrapped__()


@pytest.mark.parametrize("guarded", [True, False])
def test_only_a_difference_changes_the_answer(guarded, monkeypatch):
    monkeypatch.setattr(tensor_layouts, "guards_work", lambda: guarded)
    layouts, like = tensor_layouts.TensorLayouts(), torch.ones(2, 2)
    for other in (like.view(4), like.T, like.view(torch.int32), torch._neg_view(like)):
        first = layouts.of([like, like[0]], [1, 2])
        assert layouts.of([like.clone(), like[1]], [1, 2]) == first
        assert layouts.of([other, like[0]], [1, 2]) != first
    assert layouts.of([like], [1]) != layouts.of([like], [3])
