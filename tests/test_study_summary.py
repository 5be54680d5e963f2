import pytest
from support import ROOT


def test_the_study_page_holds_the_tables_of_the_committed_results(script, tmp_path, capsys):
    script("cifar10_summary.py", "--plots", tmp_path)
    page = (ROOT / "docs" / "study.md").read_text(encoding="utf-8")
    tables = capsys.readouterr().out.strip().split("\n\n")
    assert len(tables) == 5
    assert all(table in page for table in tables)
    assert (tmp_path / "promise.png").exists()


def test_an_unfinished_study_is_not_summarised(script, tmp_path, capsys):
    with pytest.raises(SystemExit):
        script("cifar10_summary.py", "--results", tmp_path, "--plots", tmp_path)
    assert "lacks rows for" in capsys.readouterr().err


def test_intervals_are_students_and_gaps_are_paired_by_seed(script):
    from cifar10_comparisons import Track

    values = {"a": {2: 0.33, 0: 0.11, 1: 0.22}, "b": {0: 0.1, 1: 0.2, 2: 0.3}}
    values["c"] = {0: 0.14, 1: 0.25, 2: 0.36}
    rows = [
        {"track": "scratch", "method": method, "seed": seed, "ece": value}
        for method, by_seed in values.items()
        for seed, value in by_seed.items()
    ]
    track = Track("scratch", rows)
    # Gaps of 1, 2 and 3 points: 4.303 × 1 / √3.
    assert track.gap("a", "b", "ece") == "+2.00 ± 2.48"
    assert track.gap("b", "c", "ece") == "**-5.00 ± 2.48**"
    assert track.ratio("a", "b", "ece") == "1.10 ± 0.00"
