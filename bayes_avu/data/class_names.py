"""Class names, as people and spreadsheets spell them. It imports no torch."""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from bayes_avu.core.choices import did_you_mean
from bayes_avu.data.names import some
from bayes_avu.errors import DataWarning

_INVISIBLE_AND_CURLY = str.maketrans("‘’“”–", "''\"\"-", "\u200b\u200e\u200f\ufeff\u00ad")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?%?")
# In names this short, such as the letters A and a or the genotypes AA and Aa, case may matter.
_CASE_MATTERS = 2


def _trimmed(name: str) -> str:
    name = unicodedata.normalize("NFC", name).translate(_INVISIBLE_AND_CURLY)
    return " ".join(name.strip().removeprefix("'").split())


def folded(name: str) -> str:
    """Without the differences of case, Unicode form, a full stop and what stands between words."""
    name = unicodedata.normalize("NFKC", _trimmed(name)).casefold().removesuffix(".")
    return re.sub(r"(?<=[^\W_])([ _]+|(?<=\D)-(?=\D))(?=[^\W_])", " ", name)


def value_of(name: str) -> str | Decimal:
    """What is left of a name that a spreadsheet took for a number."""
    if not _NUMBER.fullmatch(name := folded(name)):
        return name
    number = Decimal(name.removesuffix("%").replace(",", "."))
    return number / 100 if name.endswith("%") else number


def match_class(cell: str, class_names: Sequence[str]) -> str | None:
    """The class that a retyped name stands for, or `None`. The closest spelling wins.

    Raises:
        ValueError: It fits several classes equally well.
    """
    if cell in class_names:
        return cell
    for key in (_trimmed, folded, value_of):
        wanted = key(cell)
        if len(found := [name for name in class_names if key(name) == wanted]) > 1:
            raise ValueError(
                f"{cell!r} could be the class {' or '.join(map(repr, found))}; spell it as one of "
                "them, after an apostrophe if a spreadsheet changes it"
            )
        if found:
            return found[0]
    return None


def _same_class(name: str) -> str:
    """Stricter than `value_of`: where no class is known yet, 7 and 007 may well be two."""
    if len(trimmed := _trimmed(name)) <= _CASE_MATTERS:
        return trimmed
    return re.sub(r"^(-?\d+)\.0+$", r"\1", folded(name))


def _merged(counts: Counter[str], where: Path | str) -> dict[str, str]:
    """Each spelling's class, which takes the name that most images have."""
    groups, lookalikes = defaultdict(list), defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], len(name), name)):
        groups[_same_class(name)].append(name)
    for names in groups.values():
        lookalikes[value_of(names[0])].append(names[0])
    for found, verdict in (
        (groups, "spells a class in several ways, which count as the first"),
        (lookalikes, "has classes that differ only by case or by spelling, and stay apart"),
    ):
        if sets := [" and ".join(map(repr, names)) for names in found.values() if len(names) > 1]:
            message = f"{where} {verdict}: {some(sets)}. Rename them if that is wrong"
            warnings.warn(message, DataWarning, stacklevel=2)
    return {name: names[0] for names in groups.values() for name in names}


def classes_of(labels: Iterable[str], known: Sequence[str], where: Path | str) -> dict[str, str]:
    """The class of each distinct label: one of `known` if it fits, and otherwise a new one."""
    counts = Counter(labels)
    matched = {label: name for label in counts if (name := match_class(label, known)) is not None}
    return matched | _merged(Counter({n: counts[n] for n in counts.keys() - matched}), where)


def numbered(
    labels: Sequence[str], class_names: Sequence[str], where: Path | str, new_classes: bool = False
) -> tuple[list[int], list[str]]:
    """Each label's index, and the names that those count: `class_names`, then any new ones."""
    classes = classes_of(labels, class_names, where)
    new = sorted(set(classes.values()) - set(class_names))
    if new and not new_classes:
        raise ValueError(
            f"{where} has classes that the training data lacks: {some(new)}"
            + (did_you_mean(new[0], class_names) or f". Its classes are {some(class_names)}")
        )
    places = {name: place for place, name in enumerate([*class_names, *new])}
    return [places[classes[label]] for label in labels], list(places)
