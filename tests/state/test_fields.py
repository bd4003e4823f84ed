import copy

import pytest

from fastopt._state.fields import SavedFields
from fastopt._state.format import ADDED_LATER

OLD = {
    "kind": "demo",
    "settings": {"lr": 0.1, "nested": {}},
    "layers": [{"counts": {}}, {"steps": 5, "counts": {"skipped": 6}}],
    "inner": {"kind": "inner"},
    "unused": None,
}


@pytest.fixture(autouse=True)
def _later_entries(monkeypatch):
    later = {
        "seed": 1,
        "settings": {"lr": 9.0, "nested": {"depth": 2}},
        "layers": {"steps": 3, "counts": {"skipped": 4}},
        "unused": {"steps": 0},
        "section": {"names": []},
    }
    monkeypatch.setitem(ADDED_LATER, "demo", later)
    monkeypatch.setitem(ADDED_LATER, "inner", {"width": 7})


def test_later_entries_are_filled_in_at_every_depth_and_saved_ones_stay():
    state = copy.deepcopy(OLD)
    saved = SavedFields(state, "demo")
    assert saved.count("seed") == 1
    assert saved["settings"] == {"lr": 0.1, "nested": {"depth": 2}}
    assert saved.section("settings").section("nested").count("depth") == 2
    layers = saved.sections("layers", 2)
    assert [(one["steps"], one.section("counts")["skipped"]) for one in layers] == [(3, 4), (5, 6)]
    assert saved.section("inner", "inner")["width"] == layers[0].completed("inner")["width"] == 7
    assert saved["unused"] is None
    assert state == OLD


def test_no_two_states_share_a_default():
    SavedFields(OLD, "demo").section("section")["names"].append("changed")
    assert SavedFields(OLD, "demo")["section"] == {"names": []}


def test_any_other_missing_entry_is_named():
    with pytest.raises(ValueError, match=r"state\['layers'\]\[1\] has no entry 'seed'"):
        SavedFields(OLD, "demo").sections("layers", 2)[1].count("seed")
