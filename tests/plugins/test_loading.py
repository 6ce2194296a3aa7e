import pytest

from mfusion_backend import plugins
from mfusion_backend.errors import PluginError
from mfusion_backend.plugins.loading import load
from tests.plugins.examples import axpy

PASS = "from mfusion_backend import plugins\n\n@plugins.graph_pass\ndef {}(graph):\n    pass\n"


def names(given):
    return [plugin.name for plugin in load(given)]


def test_a_folder_loads_in_order_and_again_after_an_edit(tmp_path):
    (tmp_path / "b.py").write_text("from . import _shared\n" + PASS.format("second"))
    (tmp_path / "a.py").write_bytes(
        ("\ufeff" + PASS.format("first")).replace("\n", "\r\n").encode()
    )
    (tmp_path / "_shared.py").write_text(PASS.format("hidden"))
    (tmp_path / ".#a.py").write_text("an editor's lock")
    assert names(tmp_path) == ["first", "second"]
    assert load(str(tmp_path)) == load(tmp_path)
    (tmp_path / "a.py").write_text(PASS.format("third"))
    assert names([tmp_path / "a.py", tmp_path]) == ["third", "second"]


def test_a_file_that_is_imported_too_counts_once():
    assert names([axpy, axpy.__file__, axpy.axpy]) == names(axpy)
    assert names(axpy.pattern_in_triton) == ["axpy", "in_triton"]


def test_two_kernels_may_share_a_function():
    assert names(axpy.__file__).count("in_triton") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = z\n", r"(?s)NameError.*a\.py:2  y = z"),
        ("\n\ndef f(:\n", r"(?s)SyntaxError.*a\.py:3"),
        ("import sibling\n", r"from \. import NAME"),
        ("x = 1\n", "holds no plugin"),
        (PASS.format("f").replace("graph_pass", "pattern"), "neither a replacement nor a kernel"),
        (PASS.format("f").replace("graph_pass", "kernel"), r"(?s)takes a pattern.*a\.py:3"),
        (PASS.format("f").replace("(graph)", "()"), "Give it one parameter"),
    ],
)
def test_a_wrong_file(tmp_path, text, message):
    (tmp_path / "a.py").write_text(text)
    with pytest.raises(PluginError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("given", "message"),
    [("no/such/folder", "does not exist"), (names, "is not valid"), (plugins, "holds no plugin")],
)
def test_a_wrong_option(given, message):
    with pytest.raises(PluginError, match=message):
        load(given)
