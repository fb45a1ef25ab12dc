"""A table as it is published gives the same results as its clean equivalent."""

import lzma
from pathlib import Path

import pytest

NORMAL = "--estimate b --se se --prior normal"
POISSON = "--count k --exposure n --prior gamma"
BINOMIAL = "--successes k --trials n --prior beta"
INTERVAL = "--estimate b --ci-lower low_1 --ci-upper high_1 --prior normal"
P_VALUE = "--estimate b --p-value p --prior normal"

#: The options, the published table, the clean table and a fragment of the summary.
CASES = {
    "aligned": (
        NORMAL,
        " CHR     SNP    b     se \n   1     rs1  0.2100 0.0970 \n  12  rs3301 -0.041   0.11 \n",
        "b,se\n0.21,0.097\n-0.041,0.11\n",
        "consecutive spaces",
    ),
    "currency": (
        NORMAL,
        "store,b,se\nA,$1.20,$0.50\nB,-$0.30,$0.40\nC,$0.75,$0.60\n",
        "b,se\n1.2,0.5\n-0.3,0.4\n0.75,0.6\n",
        "'$1.20' is read as 1.2",
    ),
    "duplicate names": (
        INTERVAL,
        "b,low,high,trend,low,high\n41,35,47,0.2,-1,1.4\n52,44,60,1.1,0.1,2.1\n",
        "b,low_1,high_1\n41,35,47\n52,44,60\n",
        "2 of 2 rows",
    ),
    "footer": (
        POISSON,
        '"Notes"\t"Area"\tk\tn\n\t"A"\t23\t41000\n\t"B"\t51\t88000\n"---"\n"Source: registry"\n',
        "k,n\n23,41000\n51,88000\n",
        "skipped 2 lines",
    ),
    "preamble": (
        NORMAL,
        "##contig=<ID=1,length=1000>\n" * 250 + "b\tse\n0.2\t0.1\n-0.1\t0.2\n",
        "b,se\n0.2,0.1\n-0.1,0.2\n",
        "begins at line 251",
    ),
    "percent": (
        NORMAL,
        "school,b,se\nA,61%,4%\nB,48%,6%\nC,72%,5%\n",
        "b,se\n0.61,0.04\n0.48,0.06\n0.72,0.05\n",
        "'61%' is read as 0.61",
    ),
    "row names": (
        NORMAL,
        "site\tb\tse\n4\t0001\t1.2\t0.5\n17\t0002\t-0.2\t0.7\n9\t0003\t2.2\t0.9\n",
        "b,se\n1.2,0.5\n-0.2,0.7\n2.2,0.9\n",
        "row names",
    ),
    "stars": (
        NORMAL,
        "term,b,se\nx1,0.214***,(0.051)\nx2,-0.032,(0.047)\nx3,0.101*,(0.058)\n",
        "b,se\n0.214,0.051\n-0.032,0.047\n0.101,0.058\n",
        "'(0.051)' is read as 0.051",
    ),
    "suppressed": (
        POISSON,
        "k,n\n23,41000\nSuppressed,900\n51,88000\nNot Available,1200\n<10,700\n*,650\n",
        "k,n\n23,41000\n,900\n51,88000\n,1200\n,700\n,650\n",
        "biases the prior",
    ),
    "thousands": (
        BINOMIAL,
        'k,n\n31,410\n120,"2,341"\n7,95\n',
        "k,n\n31,410\n120,2341\n7,95\n",
        "'2,341' is read as 2341",
    ),
    "year as name": (
        "--estimate 2023 --se 1 --prior normal",
        "Sales,,\nid,2023,2024\na,1,2\nb,5,4\n",
        "id,2023\na,1\nb,5\n",
        "begins at line 2",
    ),
    "p-value in percent": (
        f"{P_VALUE} --percent points",
        "b,p\n1%,0.5%\n3%,0.2%\n",
        "b,p\n1,0.005\n3,0.002\n",
        "'0.5%' is read as 0.005",
    ),
    "gene symbols": (
        f"{NORMAL} --covariates c",
        "b,se,c\n1,1,GBP1\n2,1,GBP1\n9,1,GBP2\n8,1,GBP2\n0,1,GBP5\n1,1,GBP5\n",
        "b,se,c\n1,1,g1\n2,1,g1\n9,1,g2\n8,1,g2\n0,1,g5\n1,1,g5\n",
        "6 of 6 rows",
    ),
    "covariate": (
        f"{NORMAL} --covariates c",
        "b,se,c\n1,1,5%\n3,1,10%\n8,1,20%\n2,1,**\n9,1,25%\n",
        "b,se,c\n1,1,0.05\n3,1,0.1\n8,1,0.2\n2,1,\n9,1,0.25\n",
        "column 'c' has '**' in 1 row",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_published_table_gives_clean_results(run_shrink, name):
    options, published, clean, note = CASES[name]
    expected = run_shrink(clean.encode(), options).frame["post_mean", "post_sd"]
    result = run_shrink(published.encode(), f"{options} -o out.csv")
    assert note in result.stderr
    result.stdout = Path("out.csv").read_bytes()
    assert result.frame["post_mean", "post_sd"].equals(expected)


def test_output_keeps_text_of_converted_cells(run_shrink):
    Path("in.csv.xz").write_bytes(lzma.compress(CASES["stars"][1].encode()))
    assert b"\nx1,0.214***,(0.051)," in run_shrink("in.csv.xz", NORMAL).stdout
    assert "cannot write a .xz" in run_shrink("in.csv.xz", f"{NORMAL} -o in.csv.xz").error_message


def test_p_value_below_float_range_implies_standard_error(run_shrink):
    result = run_shrink(b"b,p\n0.41,3e-420\n0.02,0.31\n-0.05,0.004\n0.01,1\n", P_VALUE)
    clean = b"b,se\n0.41,0.00934729\n0.02,0.0197001\n-0.05,0.0173722\n0.01,inf\n"
    expected = run_shrink(clean, NORMAL).frame["post_sd"].to_list()
    assert result.frame["post_sd"].to_list() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "table", "message"),
    [
        (P_VALUE, "b,p\n1,0e-420\n", "must be above 0"),
        (P_VALUE, "b,p\n1,-3e-420\n", "must be above 0"),
        (P_VALUE, "b,p\n1,<0.001\n", "a bound is not a value"),
        (NORMAL, "b,se\n61%,4\n", "'61%', but column 'se' has '4' with no percent sign: give --p"),
        (NORMAL, "b,se\n$1,€2\n", "must have the same unit"),
        (f"{NORMAL} --null 50", "b,se\n61%,4%\n", "--null has no percent sign: give --percent"),
        (f"{NORMAL} --threshold 1", "b,se\n61%,4%\n", "--threshold has no percent sign"),
        ("--estimate b --se 4", "id,b\nA,61%\n", "--se is a number with no percent sign"),
        ("--estimate b --variance v", "b,v\n61%,16%\n", "scale of --variance is unknown"),
        (POISSON, "k,n\n1,($40)\n", "must not be negative"),
        (f"{NORMAL} --covariates c", "b,se,c\n1,1,<5\n2,1,5\n3,1,6\n", "a bound is not a value"),
        (POISSON, 'k,n\n1,"1,234"\n2,7\n', "'1,234'"),
        (POISSON, "k\tn\n2.340\t1\n", "give --decimal comma"),
        (INTERVAL.replace("_1", ""), "b,low,high,low,high\n2,1,3,0,4\n", "'low_1', 'low_2'"),
    ],
)
def test_ambiguous_or_invalid_value_is_rejected(run_shrink, options, table, message):
    assert message in run_shrink(table.encode(), options).error_message


def test_notation_options_resolve_ambiguous_values(run_shrink):
    options = f"{NORMAL} --percent points --parentheses negative --missing -999 --missing x"
    result = run_shrink(b"b,se\n61%,4\n(8%),5\n-999,1\nx,1\n", options)
    expected = run_shrink(b"b,se\n61,4\n-8,5\n,1\n,1\n", NORMAL)
    assert result.frame["post_mean"].equals(expected.frame["post_mean"])
