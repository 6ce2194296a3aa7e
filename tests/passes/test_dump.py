import pytest

from mfusion_backend.errors import OptionError
from mfusion_backend.ir.parse import parse_graph
from mfusion_backend.ir.text import print_graph
from mfusion_backend.passes import dump
from mfusion_backend.passes.canonicalize import canonicalize
from mfusion_backend.passes.cleanup import merge_duplicates
from mfusion_backend.passes.fold import fold_constants

TEXT = """\
graph(%0: f32[4]{1}) {
  %1 = neg %0 : f32[4]
  %2 = neg %1 : f32[4]
  %3 = materialize %2 : f32[4]{1}
  return %3
}
"""
STAGES = [("fold", [fold_constants]), ("simplify", [canonicalize, merge_duplicates])]


@pytest.fixture
def run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("PRINT_IR", "SAVE_IR", "SAVE_IR_PATH", "VERBOSE_IR_DUMP_ON_CHANGE"):
        monkeypatch.delenv(f"MFUSION_{name}", raising=False)

    def run(graph_name="forward", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"MFUSION_{name}", value)
        dumper = dump.Dumper.from_environment(graph_name)
        graph = dumper.run(parse_graph(TEXT), STAGES)
        dumper.text("kernel_0", "ret void", ".ll")
        return graph

    return run


def saved(root):
    (folder,) = root.iterdir()
    return {file.name: file.read_text() for file in sorted(folder.iterdir())}


def test_nothing_is_printed_when_off(run, monkeypatch, tmp_path, capsys):
    monkeypatch.delattr(dump, "print_graph")
    assert len(run(SAVE_IR="0", PRINT_IR="").ops) == 1
    assert list(tmp_path.iterdir()) == []
    assert capsys.readouterr().err == ""


def test_printing(run, capsys):
    run(PRINT_IR="1")
    printed = capsys.readouterr().err
    assert printed.startswith(f"# ---- forward: input ----\n{TEXT}")
    assert printed.count("# ----") == 4


def test_level_1_saves_each_stage(run, tmp_path):
    graph = run(SAVE_IR="1")
    assert saved(tmp_path / "graphs") == {
        "000_input.mfir": TEXT,
        "001_fold.mfir": TEXT,
        "002_simplify.mfir": print_graph(graph),
        "003_kernel_0.ll": "ret void",
    }


@pytest.mark.parametrize(
    ("only_changes", "passes"),
    [("0", ["fold_constants", "canonicalize", "merge_duplicates"]), ("1", ["canonicalize"])],
)
def test_level_2_saves_passes(run, tmp_path, only_changes, passes):
    run(SAVE_IR="2", SAVE_IR_PATH="a/b", VERBOSE_IR_DUMP_ON_CHANGE=only_changes)
    names = [name.split(".") for name in saved(tmp_path / "a" / "b")]
    assert [parts[1] for parts in names if len(parts) == 3] == passes


def test_graphs_of_one_name_get_a_folder_each(run, tmp_path):
    for _ in range(3):
        run("layers/<lambda>", SAVE_IR="1")
    assert [len(list(folder.iterdir())) for folder in (tmp_path / "graphs").iterdir()] == [4] * 3


@pytest.mark.parametrize("variable", ["PRINT_IR", "SAVE_IR", "VERBOSE_IR_DUMP_ON_CHANGE"])
def test_a_bad_value_lists_the_valid_ones(run, variable):
    with pytest.raises(
        OptionError, match=f"MFUSION_{variable}='yes' is not valid; use one of 0, 1"
    ):
        run(**{variable: "yes"})


def test_a_path_that_is_a_file_names_the_variable(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OptionError, match="MFUSION_SAVE_IR_PATH"):
        run(SAVE_IR="1", SAVE_IR_PATH="file")
