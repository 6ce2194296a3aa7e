import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, check, compile_with_report

PARTLY_READ = {
    "slice": lambda x, i: x[i][:1] + 1,
    "select": lambda x, i: F.embedding(i, x).exp()[0] + 1,
    "reshape": lambda x, i: x.index_select(0, i).flatten()[:5] + 1,
    "reduction": lambda x, i: x[i].sum(1)[::2] + 1,
    "diagonal": lambda x, i: x.gather(0, i.expand(4, 4).triu(1)).diagonal() + 1,
    "second index": lambda x, i: x[i][i[:1]],
    "cat": lambda x, i: torch.cat([x, x[i]])[:5] + 1,
    "division": lambda x, i: (7 // (i - 9))[:2] + 1,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PARTLY_READ)
def test_a_bad_element_raises_though_no_result_needs_it(name, dynamic):
    function, x, bad = PARTLY_READ[name], torch.randn(4, 4), torch.tensor([1, 2, 0, 9])
    compiled, report = compile_with_report(function, dynamic=dynamic)
    with pytest.raises((IndexError, RuntimeError)) as in_eager:
        function(x, bad)
    with pytest.raises(in_eager.type):
        compiled(x, bad)
    assert_same(compiled, function, x, torch.tensor([1, 2, 0, 3]))
    assert not report.fallbacks


def test_slices_that_keep_every_index_add_no_check():
    def function(x, ids):
        first, second = F.embedding(ids, x).view(2, 3, 2, 4).transpose(1, 2).chunk(2, -1)
        return first * second

    report = check(function, torch.randn(5, 8), torch.randint(5, (2, 3)), kernels=1)
    assert report.kernels[0].kind != "reduce" and "minimum" not in report.kernels[0].tile_program
