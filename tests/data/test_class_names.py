import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_avu.data.names import classes_of, match_class
from bayes_avu.errors import DataWarning

CLASSES = ["007", "0.5", "-1", "1", "true", "café", "wide_crack", "A", "a", "A-", "it's"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("007", ["7", "7.0", "'007", "7,00", "７"]),
        ("0.5", ["0,5", ".50", "50%", "5.00E-01"]),
        ("-1", ["'-1", "-1.0"]),
        ("true", ["TRUE", "True."]),
        ("café", ["cafe\u0301", "CAFÉ\xa0", "\u200bcafé"]),
        ("wide_crack", ["Wide crack", "wide-crack", " wide  crack"]),
        ("a", ["a ", "'a"]),
        ("A-", ["a-"]),
        ("it's", ["It’s"]),
        (None, ["", "70", "crack", "A+"]),
    ],
)
def test_a_retyped_name_finds_its_class(name, cells):
    assert [match_class(cell, CLASSES) for cell in cells] == [name] * len(cells)


def test_a_name_that_fits_two_classes_is_refused():
    with pytest.raises(ValueError, match="'7.0' could be the class '7' or '007'"):
        match_class("7.0", ["7", "007"])


@given(st.lists(st.text("aA 07.'-", min_size=1, max_size=4), unique=True))
def test_a_class_is_itself_however_alike_the_others_are(names):
    assert classes_of(names, names, "here") == {name: name for name in names}


def test_spellings_count_as_the_commonest():
    with pytest.warns(DataWarning, match="'cat' and 'Cat', '7' and '7.0'"):
        found = classes_of(["Cat", "cat", "cat", "7", "7.0"], [], "here")
    assert found == {"Cat": "cat", "cat": "cat", "7": "7", "7.0": "7"}


@pytest.mark.parametrize("names", [["A", "a"], ["7", "007"], ["1.1", "1.10"]])
def test_names_that_may_be_two_classes_stay_apart_with_a_warning(names):
    with pytest.warns(DataWarning, match="stay apart"):
        assert classes_of(names, [], "here") == {name: name for name in names}
