"""Total rows stay in the output, and the other rows get the same results as without them."""

import numpy as np
import polars as pl
import pytest

from priorfit.tables import limits

BINOMIAL = "--successes k --trials n --prior beta"
NORMAL = "--estimate x --se se --prior normal"
DECISIONS = "--null 0.1 --fsr 0.1 --top 2 --add rank"


@pytest.fixture
def units():
    rng = np.random.default_rng(0)
    n = rng.integers(50, 900, 12)
    return pl.DataFrame(
        {
            "g": np.repeat(["North", "South", "West"], [6, 5, 1]),
            "name": [f"unit {index}" for index in range(12)],
            "k": rng.binomial(n, rng.beta(3, 20, 12)),
            "n": n,
        }
    ).with_columns(pl.col("k").cast(pl.Int64))


def build_total(rows, name, group=None):
    sums = rows.select(pl.col("k", "n").sum())
    return sums.select(pl.lit(group, pl.String).alias("g"), pl.lit(name).alias("name"), "k", "n")


def build_layout(units, layout):
    groups = units.partition_by("g", maintain_order=True)
    subtotals = [build_total(rows, "Total", rows["g"][0]) for rows in groups]
    parts = {
        "first": [build_total(units, "All"), units],
        "last": [units, build_total(units, " TOTAL ")],
        "qualified": [build_total(units, "All areas"), units],
        "runs": [
            *(part for rows in groups for part in (rows, build_total(rows, "Subtotal"))),
            build_total(units, "Grand total"),
        ],
        "suffix": [
            part for rows in groups for part in (build_total(rows, f"{rows['g'][0]} Total"), rows)
        ],
        "groups": [units, *subtotals, build_total(units, "Total", "Total")],
        "omitted rows": [
            units,
            build_total(units, "Total: search"),
            build_total(units.head(3), "Total: display"),
        ],
    }
    return pl.concat(parts[layout])


def shrink_frame(run_shrink, frame, options):
    return run_shrink(frame.write_csv().encode(), options)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        *[(layout, "") for layout in ["first", "qualified", "runs", "suffix", "omitted rows"]],
        *[("last", DECISIONS), ("groups", ""), ("groups", "--by g"), ("runs", "--by g")],
    ],
)
def test_totals_are_excluded_from_fit(run_shrink, units, layout, options):
    table = build_layout(units, layout)
    result = shrink_frame(run_shrink, table, f"{BINOMIAL} {options}")
    assert result.frame[table.columns].equals(table)
    expected = shrink_frame(run_shrink, units, f"{BINOMIAL} {options}").frame
    assert result.frame.drop_nulls("post_mean").equals(expected)
    assert f"no result for {len(table) - len(units)} row" in result.stderr
    assert result.stderr.count("no result") == 1
    assert "Warning" not in result.stderr


def test_totals_are_detected_across_batches(run_shrink, units, monkeypatch):
    table = build_layout(units, "runs")
    expected = shrink_frame(run_shrink, table, BINOMIAL)
    monkeypatch.setattr(limits, "BATCH_BYTES", 60)
    assert shrink_frame(run_shrink, table, BINOMIAL) == expected


@pytest.mark.parametrize("name", ["Total", "All Saints", "Total Energies"])
def test_unit_with_total_label_is_fitted(run_shrink, units, name):
    units = units.with_columns(pl.col("name").replace("unit 3", name))
    result = shrink_frame(run_shrink, units, BINOMIAL)
    assert "12 of 12 rows" in result.stderr
    assert ("row 4 ('Total'): used as data" in result.stderr) == (name == "Total")
    result = shrink_frame(run_shrink, build_layout(units, "last"), BINOMIAL)
    assert result.frame["post_mean"].is_null().arg_true().to_list() == [12]


@pytest.mark.parametrize("options", ["--count k --prior gamma", NORMAL])
def test_coincidental_matches_among_many_labels_are_fitted(run_shrink, options):
    rng, row_count = np.random.default_rng(0), 4000
    table = {
        "district": rng.integers(0, 1000, row_count),
        "name": rng.choice(["Total", "All Saints", "other"], row_count, p=[0.05, 0.05, 0.9]),
        "k": rng.poisson(rng.gamma(2, 2, row_count)),
        "x": rng.normal(size=row_count),
        "se": rng.lognormal(0, 0.5, row_count),
    }
    assert "4,000 of 4,000 rows" in run_shrink(table, options).stderr


def test_large_unit_is_fitted_with_warning(run_shrink, units):
    result = shrink_frame(run_shrink, pl.concat([build_total(units, "Texas"), units]), BINOMIAL)
    assert "13 of 13 rows" in result.stderr
    assert "the first 'k' is the sum of the others" in result.stderr


def test_totals_option_overrides_detection(run_shrink, units):
    table = build_layout(units, "last")
    assert "13 of 13" in shrink_frame(run_shrink, table, f"{BINOMIAL} --totals include").stderr
    assert "11 of 12" in shrink_frame(run_shrink, table[1:], f"{BINOMIAL} --totals exclude").stderr


def test_repeated_group_label_is_group(run_shrink, units):
    table = pl.concat([units, units[:2].with_columns(g=pl.lit("All"))])
    assert "14 of 14" in shrink_frame(run_shrink, table, f"{BINOMIAL} --by g").stderr


@pytest.mark.parametrize(
    "table",
    [
        "id,k,n\nA,23,410\nB,Suppressed,90\nC,51,880\nD,17,350\nTotal,97,1730\n",
        "id,k,n\nA,23,900\nB,8,900\nC,51,900\nAll,82,900\n",
    ],
    ids=["suppressed member", "shared exposure"],
)
def test_poisson_total_is_detected(run_shrink, table):
    assert "1 row of totals" in run_shrink(table.encode(), "--count k --exposure n").stderr


@pytest.mark.parametrize(
    ("row", "is_total"),
    [("0.38,0.06", True), ("0.35,0.07", True), ("1.4,0.28", True), ("0.38,0.15", False)],
    ids=["weighted mean", "mean", "sum", "ordinary"],
)
def test_summary_estimate_is_detected(run_shrink, row, is_total):
    table = f"id,x,se\nA,0.2,0.1\nB,-0.1,0.2\nC,0.8,0.15\nD,0.5,0.1\nOverall,{row}\n"
    assert ("1 row of totals" in run_shrink(table.encode(), NORMAL).stderr) == is_total


ROWS = "A,5,20\nB,10,35\nC,15,40\nD,5,25\nE,7,30\nF,8,50\n"


@pytest.mark.parametrize(
    ("rows", "total_indices"),
    [
        (f"{ROWS}Total,55,230\n", [6]),
        (f"Total,55,230\n{ROWS}", []),
        (f"{ROWS}Total,500,2300\n", []),
        (f"{ROWS}Total: Account,500,2300\nTotal: Display,1,9\n", [6, 7]),
        (f"United States,50,200\n{ROWS}", [0]),
        (f"United States,50,900\n{ROWS}", []),
        (f"{ROWS},50,200\n", [6]),
        (f",50,200,Grand total\n{ROWS}", [0]),
        (f"{ROWS}Subtotal colectomy,4,10\nTotal,54,210\n", [7]),
    ],
)
def test_inexact_and_unusually_labelled_totals_are_classified(run_shrink, rows, total_indices):
    frame = run_shrink(f"id,k,n\n{rows}".encode(), BINOMIAL).frame
    assert frame["post_mean"].is_null().arg_true().to_list() == total_indices


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (
            "id,k,w\nA,0,50\nB,1,30\nC,2,10\nD,3,4\nTotal,62,94\n",
            "--count k --weight w --prior gamma",
        ),
        ("id,x\nA,1\nB,2\nC,4\nD,3\nAverage,2.5\n", "--estimate x --se 1 --prior normal"),
    ],
)
def test_weight_sum_and_exact_mean_are_totals(run_shrink, table, options):
    assert "4 of 5 rows" in run_shrink(table.encode(), options).stderr


def test_report_omits_total_label_and_footer(run_shrink, tmp_path):
    table = f"id,k,n\n{ROWS}Total: a@example.org,50,200\nExported by b@example.org\n"
    result = run_shrink(table.encode(), f"{BINOMIAL} --report report.html")
    assert result.stderr.count("example.org") == 2
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "row 7 (see" in html
    assert "example.org" not in html
