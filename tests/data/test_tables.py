import csv
import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayes_avu._support.files import as_text, from_text
from bayes_avu.data.images import Images
from bayes_avu.data.names import file_checksum
from bayes_avu.data.sources import open_foreign, open_labelled, open_source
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


def lay_out(root, table, rows, files):
    """Each file holds its own name, so that no two are equal."""
    for name in (*files, table):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name, encoding="utf-8")
    with (root / table).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(row.split(",") if isinstance(row, str) else row for row in rows)
    return str(root / table)


def labelled(images):
    pairs = zip(images.items, images.labels, strict=True)
    return {file.read_text(encoding="utf-8"): images.class_names[i] for file, i in pairs}


UPLOAD, LOCAL = "/data/upload/1/0a1b2c3d-", "/data/local-files/?d=photos/"


@pytest.mark.parametrize(
    ("table", "rows", "files"),
    [
        (
            "train.csv",
            ["id,label", "1,a", "2,b"],
            ["train_images/001.jpg", "train_images/002.PNG", "test/001.jpg", "test/002.jpg"],
        ),
        ("t.csv", ["image_id,class", "x,a", "y,b"], ["part1/x.jpg", "part2/y.jpg"]),
        (
            "t.csv",
            ["file,label", "x.jpg,a", "y.jpg,b"],
            ["all/a/x.jpg", "all/b/y.jpg", "all/b/x.jpg"],
        ),
        (
            "export.csv",
            ["choice,id,image", f"a,1,{UPLOAD}my_x.jpg", f"b,2,{UPLOAD}%C3%A9.jpg"],
            ["images/my x.jpg", "images/e\u0301.jpg"],
        ),
        (
            "t.csv",
            ["image,choice", f"{LOCAL}x.jpg,a", f"{LOCAL}y.jpg,b"],
            ["photos/x.jpg", "photos/y.jpg"],
        ),
        ("_classes.csv", ["filename, b, a", "x.jpg, 0, 1", "y.jpg, 1, 0"], ["x.jpg", "y.jpg"]),
        ("t.csv", ["path,label", r"C:\me\p\x.JPG,a", "/old/p/y.jpg,b"], ["p/x.jpg", "p/y.jpg"]),
        ("labels/t.csv", ["path,label", "p/x.jpg,a", "p/y.jpg,b"], ["p/x.jpg", "p/y.jpg"]),
        (
            "t.csv",
            ["path,label,decision", "~x.jpg,a,accept", " y.jpg,b,reject"],
            ["~x.jpg", " y.jpg"],
        ),
    ],
)
def test_each_row_finds_its_own_file(tmp_path, table, rows, files):
    source = open_source(lay_out(tmp_path, table, rows, files))
    assert labelled(source.splits["train"]) == {files[0]: "a", files[1]: "b"}


@pytest.mark.parametrize(
    ("rows", "files", "message"),
    [
        (["1,a", "2,b"], ["mon/1.png", "mon/2.png", "tue/1.png", "tue/2.png"], "could be"),
        (["1,a", "2,b"], ["1.png", "1.jpg", "2.png"], "could be"),
        (["mon/1.png,a", "mon/2.png,b"], ["tue/1.png", "tue/2.png"], "lacks: mon/1.png"),
        (
            ["1,a", "2,b", "3,b"],
            ["train/1.png", "train/2.png", "test/1.png", "test/3.png"],
            "lacks: 3",
        ),
        ([f"{UPLOAD}1.png,a", "/data/upload/1/ffffffff-1.png,b"], ["p/1.png"], "both lead to"),
    ],
)
def test_a_namesake_is_not_taken_for_the_file(tmp_path, rows, files, message):
    with pytest.raises(ValueError, match=message):
        open_source(lay_out(tmp_path, "train.csv", ["path,label", *rows], files))


def test_a_folder_with_a_table_in_each_split_is_read_whole(tmp_path):
    for split, rows in (("train", ["x.jpg,1,0", "y.jpg,0,1"]), ("valid", ["x.jpg,0,1"])):
        files = [f"{split}/{row[:5]}" for row in rows]
        lay_out(tmp_path, f"{split}/_classes.csv", ["filename,a,b", *rows], files)
    source = open_source(str(tmp_path))
    assert labelled(source.splits["train"]) == {"train/x.jpg": "a", "train/y.jpg": "b"}
    assert labelled(source.splits["val"]) == {"valid/x.jpg": "b"}
    lay_out(tmp_path, "valid/_classes.csv", ["filename,a,b", "x.jpg,1,1"], [])
    with pytest.raises(ValueError, match="line 2 .* marks a and b"):
        open_source(str(tmp_path))


ODD_NAMES = ["~scan1.png", " lead.png", "lead.png", "=1.png", "'a.png", 'a,"b"\n.png', "a\\b.png"]


def predicted(root, answers):
    lay_out(root, "decisions.csv", [], files := [f"new/{name}" for name in ODD_NAMES])
    rows = [
        [as_text(cell) for cell in (name, "cat", "accept", file_checksum(root / file))] + [answer]
        for name, file, answer in zip(ODD_NAMES, files, answers, strict=True)
    ]
    return lay_out(root, "decisions.csv", ["path,label,decision,checksum,answer", *rows], [])


def test_names_and_retyped_answers_survive_predicts_table(tmp_path):
    answers = ["7", "Cat ", "'007", "7.0", "CAT", "007", "cat"]
    table, expected = (
        predicted(tmp_path, answers),
        ["007", "cat", "007", "007", "cat", "007", "cat"],
    )
    found = labelled(open_labelled(table, ["007", "cat"], "test"))
    assert found == {f"new/{name}": label for name, label in zip(ODD_NAMES, expected, strict=True)}
    (tmp_path / "new/lead.png").write_text("another day's photo")
    with pytest.raises(ValueError, match="lacks: lead.png.*checksum"):
        open_labelled(table, ["007", "cat"], "test")


def test_a_models_guess_is_never_taken_for_a_label(tmp_path):
    table = predicted(tmp_path, ["dog", "cat", *[""] * 5])
    with pytest.warns(DataWarning, match="5 rows .* guess"):
        assert labelled(open_source(table).splits["train"]) == {
            "new/~scan1.png": "dog",
            "new/ lead.png": "cat",
        }
    assert len(open_foreign(table)) == 7
    untouched = predicted(tmp_path, [""] * 7)
    old = lay_out(tmp_path, "old.csv", ["path,label,decision", "new/lead.png,cat,accept"], [])
    job = lay_out(tmp_path, "labels.csv", ["path,label,source", "new/lead.png,cat,model"], [])
    for guesses in (untouched, old, job):
        with pytest.raises(ValueError, match="a model's guesses"):
            open_labelled(guesses, ["cat", "dog"], "test")


def test_an_edited_label_is_known_by_the_guess_beside_it(tmp_path):
    rows = ["1.png,dog,cat,defer,", "2.png,CAT,cat,defer,", "3.png,dog,cat,accept,cat"]
    files = ["1.png", "2.png", "3.png"]
    table = lay_out(tmp_path, "t.csv", ["path,label,guess,decision,answer", *rows], files)
    with pytest.warns(DataWarning, match="1 rows .* guess.* 2.png"):
        images = open_source(table).splits["train"]
    assert labelled(images) == {"1.png": "dog", "3.png": "cat"}
    assert images.chances.tolist() == [0, 0]


REVIEW_COLUMNS = ["path", "label", "source", "guess", "answered", "chance", "checksum"]
REVIEW_ROWS = [
    ["checked.png", "cat", "person", "", "cat", "0.25"],
    ["corrected.png", "dog", "model", "cat", "", "0.25"],
    ["guess.png", "'007", "model", "'007", "", "0"],
    ["hard.png", "dog", "person", "", "dog", "0"],
    ["unclear.png", "", "person", "", "", "0"],
]


def review_table(root, edits=None, without=()):
    """`job/labels.csv` beside `photos/`. `edits` change the cells of the guess."""
    lay_out(root, "job/job.json", [], [f"photos/{row[0]}" for row in REVIEW_ROWS])
    job = {"format": "bayes-avu review job", "images": str(root / "photos")}
    (root / "job/job.json").write_text(json.dumps(job))
    rows = [
        dict(zip(REVIEW_COLUMNS, [*row, file_checksum(root / "photos" / row[0])], strict=True))
        for row in REVIEW_ROWS
    ]
    rows[2] |= edits or {}
    columns = [column for column in REVIEW_COLUMNS if column not in without]
    cells = [[row[column] for column in columns] for row in rows]
    return lay_out(root, "job/labels.csv", [columns, *cells], [])


@pytest.mark.parametrize(
    "edits", [{}, {"source": "person"}, {"source": "me"}, {"guess": ""}, {"label": "7"}]
)
def test_a_reviews_table_gives_the_persons_labels_and_their_chances(tmp_path, edits):
    table = review_table(tmp_path, edits)
    for place in (table, shutil.copy(table, tmp_path / "photos")):
        with pytest.warns(DataWarning, match="1 rows .* guess.*: guess.png"):
            images = open_source(str(place)).splits["train"]
        assert labelled(images) == {
            "photos/checked.png": "cat",
            "photos/corrected.png": "dog",
            "photos/hard.png": "dog",
        }
        assert images.chances.tolist() == [0.25, 0, 0]


@pytest.mark.parametrize(
    "without", [["guess", "answered", "chance", "checksum"], ["source", "guess"]]
)
def test_a_reviews_table_with_fewer_columns_still_gives_no_guess(tmp_path, without):
    with pytest.warns(DataWarning, match="2 rows .* guess"):
        images = open_source(review_table(tmp_path, without=without)).splits["train"]
    assert images.names.tolist() == ["checked.png", "hard.png"]
    assert images.chances.tolist() == [0 if "chance" in without else 0.25, 0]


def test_a_review_in_which_the_person_labelled_everything_is_ordinary_data(tmp_path):
    rows = ["path,label,source", "1.png,a,person", "2.png,b,person", "3.png,,person"]
    images = open_source(lay_out(tmp_path, "labels.csv", rows, ["1.png", "2.png"])).splits["train"]
    assert (len(images), images.chances) == (2, None)


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.DataWarning")
def test_a_reviews_label_never_goes_on_other_content_or_with_a_false_chance(tmp_path):
    table = review_table(tmp_path)
    (tmp_path / "photos/hard.png").write_text("another photo")
    with pytest.raises(ValueError, match="lacks: hard.png.*checksum"):
        open_source(table)
    with pytest.raises(ValueError, match="line 4 .* chance 25"):
        open_source(review_table(tmp_path, {"guess": "", "answered": "cat", "chance": "25"}))


@given(st.text(" '=0.7e-a\t", max_size=6))
def test_marking_a_cell_as_text_can_be_undone(cell):
    assert from_text(as_text(cell)) == cell
