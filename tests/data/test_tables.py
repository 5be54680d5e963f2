import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_avu.data.images import Images
from bayes_avu.data.sources import open_source
from bayes_avu.data.splits import fold_numbers, make_splits
from bayes_avu.errors import DataWarning

ROWS = [("a/1.png", "007"), ("a/2, é.png", "NA"), ("b/3.png", "x; y"), ("b/4.png", "007")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("table")
    for name, _ in ROWS:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    return root


def read(root, content):
    (root / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    source = open_source(str(root / "t.csv"))
    images = source.splits["train"]
    return [
        (name, source.class_names[i]) for name, i in zip(images.names, images.labels, strict=True)
    ]


@given(
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    heading=st.sampled_from([("path", "label"), ("File Name", " Class ")]),
    rows=st.permutations(ROWS),
    habits=st.sets(st.sampled_from(["bom", "hint", "title", "backslashes", "blanks"])),
)
def test_a_table_as_people_save_it_reads_the_same(
    root, delimiter, ending, quoting, heading, rows, habits
):
    text = io.StringIO("", newline="")
    text.write("\ufeff" * ("bom" in habits) + f"sep={delimiter}{ending}" * ("hint" in habits))
    rows = [
        (path.replace("/", "\\") if "backslashes" in habits else path, label)
        for path, label in rows
    ]
    rows = [
        *[("Labels; March", "")] * ("title" in habits),
        heading,
        *rows,
        *[("", "")] * ("blanks" in habits),
    ]
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([*row, *[""] * 2 * ("blanks" in habits)] for row in rows)
    assert read(root, text.getvalue()) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\na/1.png,a\nb/9.png,b", "lacks: b/9.png"),
        ("path,label\na/1.png,a\n./a/1.png,b", "line 3 .* a/1.png the label 'b'"),
        ("path,label\na/1.png,a\nb/3.png,", "line 3 .* no label"),
        ("a/1.png,a\nb/3.png,b", "must name a path column"),
        ("path,label\na/1.png,a,b", "more cells"),
        ("path,label,split\na/1.png,a,dev", "split 'dev'"),
        (
            "path,label,split,group\na/1.png,a,train,p\nb/3.png,b,test,p",
            "group 'p' in train and in test",
        ),
        ("path,label\na/1.png,é".encode("cp1252"), "CSV UTF-8"),
        ("path,label\na/1.png,a".encode("utf-16"), "CSV UTF-8"),
        ("", "lists no images"),
    ],
)
def test_a_tables_fault_is_named(root, content, message):
    with pytest.raises(ValueError, match=message):
        read(root, content)


def test_a_repeated_row_counts_once_and_is_named(root):
    with pytest.warns(DataWarning, match="repeats 1 rows.*a/1.png"):
        assert len(read(root, "path,label\na/1.png,a\nb/3.png,b\na/1.png,a")) == 2


@given(st.integers(0, 1000), st.integers(20, 60))
def test_no_group_straddles_a_split_or_a_fold(seed, count):
    random = np.random.default_rng(seed)
    groups, labels = random.integers(count, size=200).astype(str), random.integers(3, size=200)
    images = Images(np.zeros((200, 1, 1, 1), np.uint8), np.arange(200).astype(str), labels, groups)
    splits = make_splits({"train": images}, validation=0.3, test=0.2, seed=seed)
    assert sum(len(set(own.groups)) for own in splits) == len(set(groups))
    assert sum(map(len, splits)) == 200
    assert len(splits.test) == pytest.approx(40, abs=10)
    folds = fold_numbers(images, 5, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    assert np.bincount(folds).min() > 25
