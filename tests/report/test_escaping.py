import csv
import html
import re
import shutil

import pytest
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import RendererAgg
from playwright.sync_api import sync_playwright

from blackbox_audit.report import console
from blackbox_audit.report.page import render_notebook_html
from blackbox_audit.report.write import write_report
from tests.report.runs import SPECIAL_NAMES, build_run


def test_markdown_escapes_names(special_names_report):
    source = (special_names_report / "tables/table-1-mechanisms.md").read_text()
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source)
    assert set(re.findall(r"<(\w+)", page)) == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(SPECIAL_NAMES) <= {html.unescape(cell) for cell in re.findall(r"<td>(.*)</td>", page)}
    assert r"\$x\$" in source  # GitHub renders unescaped dollar signs as math.


def test_csv_escapes_formulas(special_names_report):
    cells = set()
    for path in special_names_report.glob("tables/*.csv"):
        cells |= {cell for row in csv.reader(path.read_text().splitlines()) for cell in row}
    assert {"'=1+1", *SPECIAL_NAMES} - cells == {"=1+1"}
    assert not [cell for cell in cells if re.match(r"[=+@]|-\D", cell)]


def test_latex_escapes_names(special_names_report):
    source = (special_names_report / "tables/table-1-mechanisms.tex").read_text()
    for escaped_text in (
        r"a\_b\&c",
        r"\$x\$",
        r"\textless{}script\textgreater{}",
        r"\textbackslash{}input\{d\} 50\% \#",
    ):
        assert escaped_text in source


def test_figures_do_not_parse_names_as_mathtext(tmp_path, monkeypatch):
    is_math_by_text = {}
    draw_text = RendererAgg.draw_text

    def record_text(self, context, x, y, text, font, angle, ismath=False, mtext=None):
        is_math_by_text[text.strip()] = ismath
        draw_text(self, context, x, y, text, font, angle, ismath, mtext)

    monkeypatch.setattr(RendererAgg, "draw_text", record_text)
    names = ["<script>", "=1+1", "a_b&c", "$x$", r"$\nonsense$"]
    write_report([build_run("_$y$", class_names=names, attacks=["mim"])], tmp_path)
    assert {*names, "_$y$", "rejected"} <= set(is_math_by_text)
    assert not any(is_math_by_text.values())


def test_notebook_and_terminal_outputs_escape_names():
    run = build_run("<script>\x1b[2J")
    page = render_notebook_html(run)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "<style" not in page
    assert "\x1b" not in console.format_run_summary(run)


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires Chromium")
def test_html_report_is_self_contained_and_escapes_names(special_names_report, tmp_path):
    html_path = shutil.copy(special_names_report / "report.html", tmp_path)
    browser_events, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: browser_events.append(payload))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{html_path}")

        assert not browser_events
        assert [url for url in requests if not url.startswith("data:")] == [f"file://{html_path}"]
        assert page.locator("script").count() == 0
        assert set(SPECIAL_NAMES) <= set(page.locator("td").all_text_contents())
        assert "</pre><script>alert(1)</script>" in page.locator("pre").inner_text()
        sections = page.locator("h2").all_inner_texts()
        assert (sections[:2], sections[-1]) == (["Summary", "Robustness curves"], "Reproduce")
        loaded_image_count = page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")
        assert loaded_image_count == len(list(special_names_report.glob("figures/*.png"))) > 0
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
