"""The HTML page, read by a parser rather than a browser."""

import dataclasses
from html.parser import HTMLParser

import pytest
import torch

from mfusion_backend import Report, explain, fuse
from mfusion_backend.ir.graph import Location
from mfusion_backend.tools.page.rails import draw_rails

NAME = "\"'></template></script><img src=//example.com onerror=alert(1)>{{ 7 * 7 }}&amp;"


def layer(x):
    with fuse.by_register(name=NAME):
        y = x.softmax(-1)  # </pre><b>bold
    return y.sort().values.sin() + y


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)

    def attributes_of(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


@pytest.fixture(scope="module")
def report():
    return explain(lambda x: layer(layer(x)), torch.randn(4, 32, requires_grad=True))


def test_the_page_has_the_graph_the_lines_and_the_code(report, tmp_path):
    report.save(str(tmp_path / "report.html"))
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    both = report, report.backward
    rows = [x for x in page.attributes_of("button") if x.get("class", "").startswith("row")]
    assert len(rows) == sum(len(x.steps) for x in both)
    assert len(page.attributes_of("path")) == sum(len(x.unfused) for x in both)
    assert all(page.texts.count(kernel.source) == 1 for x in both for kernel in x.kernels)
    assert any(text.endswith("y = x.softmax(-1)  # </pre><b>bold") for text in page.texts)
    text = "".join(page.texts)
    assert all(pair.reason in text for pair in report.unfused)
    assert f"{report.eager_launches - report.launches} saved" in text


def test_markup_stays_text_and_nothing_is_fetched(report):
    (frame,) = Page(report._repr_html_()).elements
    assert (frame[0], frame[1]["sandbox"]) == ("iframe", "allow-scripts")
    page = Page(frame[1]["srcdoc"])
    assert NAME in page.texts
    assert len(page.attributes_of("script")) == 1 and not page.attributes_of("img")
    names = {name for _, attributes in page.elements for name in attributes}
    assert not [name for name in names if name in ("src", "href") or name.startswith("on")]


def test_lines_of_a_file_that_changed_come_from_the_trace(report):
    lines = [Location(__file__, 1, "as it was"), Location("gone\udcff.py", 3, "y = x")]
    changed = Report(steps=[dataclasses.replace(report.steps[0], lines=lines)])
    page = Page(Page(changed._repr_html_()).elements[0][1]["srcdoc"])
    assert {"as it was", "y = x"} <= set(page.texts)


def test_saving_keeps_links_and_modes_and_names_a_bad_path(tmp_path):
    real, link = tmp_path / "real.html", tmp_path / "link.html"
    real.touch(0o600)
    link.symlink_to(real)
    Report().save(link)
    assert "Nothing was compiled" in real.read_text() and real.stat().st_mode & 0o777 == 0o600
    with pytest.raises(FileNotFoundError, match=r"missing/report\.html"):
        Report().save(tmp_path / "missing" / "report.html")
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_lanes_are_reused_and_the_drawing_stays_narrow():
    assert draw_rails([(n, n + 2) for n in range(0, 999, 2)]).width == draw_rails([(0, 2)]).width
    assert draw_rails([(n, 999) for n in range(999)]).width < 130
