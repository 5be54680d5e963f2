"""Every call that a release took is still taken."""

import json
from importlib import import_module

import pytest
from public_surface import surface
from support import FIXTURES


def breaks(then, now):
    """Why a call that fitted the parameters `then` may not fit those `now`."""
    in_order = [[p.rstrip("=") for p in own if p[0] not in "*."] for own in (then, now)]
    optional = [
        {p.strip("*="): p.endswith("=") or p[:2] in ("**", "..") for p in own}
        for own in (then, now)
    ]
    found = [f"{name} is gone" for name in optional[0].keys() - optional[1].keys()]
    found += [
        f"{n} is required" for n, own in optional[1].items() if not own and optional[0].get(n, True)
    ]
    return found + ["the order changed"] * (in_order[1][: len(in_order[0])] != in_order[0])


def test_a_break_is_noticed():
    assert not breaks(["a", "*b="], ["a=", "b=", "*c="])
    for now in (["a"], ["a", "*b"], ["c=", "a", "*b="], ["a", "*b=", "*c"], ["*a", "*b="]):
        assert breaks(["a", "*b="], now)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_all_of_a_releases_surface_is_still_there(release):
    then, now = json.loads((FIXTURES / f"surface-{release}.json").read_text()), surface()
    assert len(then) > 200
    assert not then.keys() - now.keys()
    assert not {name: found for name in then if (found := breaks(then[name], now[name]))}


def test_the_records_that_commands_return_keep_their_attributes():
    watch = import_module("bayes_avu.workflow.monitoring").Watch
    assert {"alarm", "sentences", "strangest", "plot"} <= {*dir(watch), *watch.__annotations__}
