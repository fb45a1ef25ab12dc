import priorfit as pf


def test_report_with_figures_is_reproducible(tmp_path):
    fit = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
    for name in ("a.html", "b.html"):
        pf.report(fit, tmp_path / name)
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "b.html").read_bytes()
