"""Saving and loading typed functions and exported programs."""

import collections
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import mfusion_backend
from mfusion_backend import ArgumentError, ArtifactError, fuse
from mfusion_backend import typing as mt
from tests.support import assert_same
from tests.typed.programs import Pair, Rows, assert_native, gradients, kernels_of


@pytest.fixture
def reloaded(tmp_path):
    def reload(function, **settings):
        mfusion_backend.compile(function, **settings).save(tmp_path / "f.mfusion")
        return mfusion_backend.load(tmp_path / "f.mfusion")

    return reload


def test_variants_and_the_errors_between_them(reloaded):
    def f(x: Rows, scale: float = 0.5):
        return (x * scale).amax(0), x[1:]

    loaded = reloaded(f)
    for rows in (1, 2, 3, 70):
        x = torch.randn(rows, 4)
        assert_same(loaded, f, x)  # which links its variant
        assert_native(loaded, f, x, 2.0)
    assert kernels_of(loaded, x)
    with pytest.raises(RuntimeError, match=r"f\(N=0\) fails: reducing over zero-size [^\n]*$"):
        loaded(torch.ones(0, 4))
    with pytest.raises(ArgumentError, match=r"'x' is declared Tensor\(\[N, 4\], float32\)"):
        loaded(torch.ones(3, 5))
    with pytest.raises(ArgumentError, match=r"returns a view of argument 'x'.*contiguous\(\)"):
        loaded(torch.ones(4, 3).t())


def test_what_only_the_original_could_answer(reloaded):
    def f(x: mt.Tensor([mt.DimVar("N", min=2)]), y: mt.Tensor([2])):
        return y.add_(x.sum()) + (1 if x.shape[0] * x.shape[0] % 1000 == 900 else 2)

    loaded, x = reloaded(f), torch.ones(30)
    assert_native(loaded, f, x[:5], torch.ones(4)[::2])
    with pytest.raises(ArgumentError, match="updates argument 'y', which must not share memory"):
        loaded(x[:5], x[:2])
    with pytest.raises(ArgumentError, match=r"has no kernels for f\(N=30\)"):
        loaded(x, torch.ones(2))


def test_containers(reloaded):
    named = collections.namedtuple("Named", "first second")

    def f(x: Pair):
        return named(x.max(1), collections.OrderedDict(shape=x.shape, more=[None, "text"]))

    x = torch.randn(2, 4)
    assert repr(reloaded(f)(x)) == repr(f(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x: Pair):
        return self.norm(self.linear(x)).relu()


def test_training_and_saving_again(reloaded, tmp_path):
    model, x = Model(), torch.randn(2, 4, requires_grad=True)
    loaded = reloaded(model, train=True)
    ours, theirs = (gradients(f, x, held=list(f.parameters())) for f in (loaded, model))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    loaded.save(tmp_path / "f.mfusion")
    again = mfusion_backend.load(tmp_path / "f.mfusion")
    assert model.norm.num_batches_tracked == 1
    torch.testing.assert_close(again.state_dict(), dict(model.state_dict()))


@torch.no_grad()
def test_frozen_weights(reloaded):
    model = Model().eval()
    assert_same(reloaded(model, options={"freeze": True}), model, torch.randn(2, 4))


class Exported(Model):
    def forward(self, x, parts, *, power):
        with fuse.by_register("joined", strict=True):
            y = torch.cat([x, parts["more"][0]]).sin() ** power
        return {"y": self.norm(self.linear(y))}


def test_an_exported_program(reloaded, tmp_path):
    model, rows = Exported(), Dim("rows", min=3, max=100)

    def arguments(count, more=None):
        return torch.randn(count, 4), {"more": [torch.randn(more or 2 * count + 1, 4)]}

    shapes = {"x": {0: rows}, "parts": {"more": [{0: 2 * rows + 1}]}, "power": None}
    program = torch.export.export(model, arguments(5), {"power": 2}, dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "f.pt2")
    loaded = reloaded(torch.export.load(tmp_path / "f.pt2"), options={"auto_fuse": False})
    for args in map(arguments, (3, 100)):
        torch.testing.assert_close(loaded(*args, power=2), model(*args, power=2))
    torch.testing.assert_close(loaded.state_dict(), dict(model.state_dict()))
    assert len(kernels_of(loaded, *arguments(4), power=2)) == 1
    for args, reason in [((2,), "at least 3"), ((101,), "at most 100"), ((4, 10), "another size")]:
        with pytest.raises(ArgumentError, match=reason):
            loaded(*arguments(*args), power=2)
    with pytest.raises(ArgumentError, match="'power' is declared 2, but got int 3"):
        loaded(*arguments(4), power=3)
    with pytest.raises(ArtifactError, match="is not an mfusion artifact"):
        mfusion_backend.load(tmp_path / "f.pt2")


@pytest.mark.parametrize("machine", ["host_model", "interpreter"], indirect=True)
def test_the_npus_generators(reloaded, machine):
    def f(x: mt.Tensor([mt.DimVar("N", min=2), 4]), index: mt.Tensor([2], "int64"), scale: float):
        return x[index] * scale

    loaded, x = reloaded(f, options=machine.options), torch.randn(5, 4)
    assert_same(loaded, f, x, torch.tensor([4, 0]), 1.5)
    assert kernels_of(loaded, x, torch.tensor([4, 0]), 1.5)
    with pytest.raises(IndexError):
        loaded(x, torch.tensor([5, 0]), 1.5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.mfusion"
    mfusion_backend.compile(Model().eval()).save(path)
    return path


def test_a_truncated_or_damaged_file_is_refused_or_runs_the_same(saved, tmp_path):
    data, path, x = saved.read_bytes(), tmp_path / "damaged", torch.randn(2, 4)
    expected = mfusion_backend.load(saved)(x)
    for length in (*range(0, len(data), 97), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ArtifactError, match="truncated or damaged"):
            mfusion_backend.load(path)
    refused = 0
    for position in (positions := range(0, len(data), 13)):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x11]) + data[position + 1 :])
        try:
            assert torch.equal(mfusion_backend.load(path)(x), expected)  # it hit a date, say
        except ArtifactError:
            refused += 1
    assert refused > 0.7 * len(positions)


def needs(**changes):
    return lambda manifest: manifest["needs"].update(changes)


def naming(value):
    return lambda manifest: manifest["function"].update(refusals=value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(version=3), "has format version 3.*Upgrade"),
        (needs(machine="Linux on riscv64"), "holds code for Linux on riscv64, but this is"),
        (needs(features=["avx4096"]), "needs the processor features avx4096"),
        (needs(chips={"xpu:0": "sm_1"}), r"compiled for xpu:0 \(sm_1\).*has no xpu device"),
        (needs(operators=["custom.op.default"]), r"calls custom\.op\.default.*import the package"),
        (needs(operators=["load_library.__func__"]), r"torch\.ops does not have"),
        (naming({"function": "builtins.print"}), "damaged"),
        (naming({"torch": "load"}), "no dtype"),
        (naming({"exception": "print"}), "damaged"),
    ],
)
def test_a_file_that_cannot_run_here(saved, tmp_path, edit, message):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "edited", "w") as target:
        manifest = json.loads(source.read("manifest.json"))
        edit(manifest)
        for name in source.namelist():
            data = json.dumps(manifest) if name == "manifest.json" else source.read(name)
            target.writestr(name, data)
    with pytest.raises(ArtifactError, match=message):
        mfusion_backend.load(tmp_path / "edited")


def test_a_failed_save_leaves_the_old_file(tmp_path):
    def f(x: Pair):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    fast, path = mfusion_backend.compile(f), tmp_path / "old"
    assert_same(fast, lambda x: x.sin(), torch.ones(2, 4))
    path.write_text("old")
    with pytest.raises(ArtifactError, match=r"cannot be saved.*torch\.cond"):
        fast.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match="missing/f"):
        fast.save(tmp_path / "missing" / "f")
