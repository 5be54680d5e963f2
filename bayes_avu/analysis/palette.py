"""One colour for each method, from Paul Tol's colour-blind-safe "muted" and "vibrant" schemes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

_COLOURS = {
    "vanilla": "#555555",
    "temp-scaling": "#DDCC77",
    "ensemble": "#117733",
    "dropout": "#44AA99",
    "svi": "#332288",
    "svi-ts": "#88CCEE",
    "svi-avuts": "#AA4499",
    "svi-avuc": "#CC6677",
    "vanilla-avuc": "#882255",
    "vanilla-avuts": "#999933",
    "svi-adaptive": "#EE7733",
    "vanilla-adaptive": "#0077BB",
}
_COLOURS |= {"uncalibrated": _COLOURS["vanilla"], "avuts": _COLOURS["svi-avuts"]}
_DASHES = ("solid", "dashed", "dotted", "dashdot")


def line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A label's first word names its method. Runs of one method differ in their dashes.

    Other labels take the colours that are left, in order.
    """
    methods = {label: label.partition(" ")[0].lower() for label in labels}
    taken = {_COLOURS.get(method) for method in methods.values()}
    spare = sorted(dict.fromkeys(_COLOURS.values()), key=taken.__contains__)
    styles, uses = {}, Counter[str]()
    for label, method in methods.items():
        if method not in _COLOURS:
            spare.append(spare.pop(0))
        colour = _COLOURS.get(method, spare[-1])
        styles[label] = {"color": colour, "linestyle": _DASHES[uses[colour] % len(_DASHES)]}
        uses[colour] += 1
    return styles
