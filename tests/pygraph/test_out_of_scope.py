"""The guide's table of what is out of scope is true: all that it names is refused, and it names all that is."""

import operator
import re
from pathlib import Path

import pytest
from small_graphs import new_graph

from tridnn.frontend import cudnn
from tridnn.frontend.cudnn.operations.out_of_scope import OutOfScopeMethods

_PAGE = (Path(__file__).parents[2] / "docs" / "guide" / "cudnn.md").read_text()
_ROWS = re.findall(r"^\|.*?\|(.*?)\|", _PAGE.split("## Out of scope")[1].split("\n## ")[0], re.MULTILINE)
LISTED = re.findall(r"`(.*?)`", "".join(_ROWS))
_METHODS = [name for name in vars(OutOfScopeMethods) if not name.startswith("_")]
_MEMBERS = [str(member) for kind in (cudnn.data_type, cudnn.tensor_reordering) for member in kind]


def use(name):
    """Validate a graph that is sound but for this feature."""
    g = new_graph()
    x, channels = g.tensor([2, 32, 4, 4]), g.tensor([1, 32, 1, 1])
    if name in _METHODS:
        getattr(g, name)(x, x, x)
    elif name.startswith("data_type."):
        g.identity(x.set_data_type(operator.attrgetter(name)(cudnn)))
    elif name.startswith("tensor_reordering."):
        g.identity(x.set_reordering_type(operator.attrgetter(name)(cudnn)))
    elif name == "peer_stats":
        g.batchnorm_backward(x, x, channels, channels, channels, peer_stats=[channels])
    elif name == "ragged_offset":
        g.identity(x.set_ragged_offset(g.tensor([3, 1, 1, 1], data_type=cudnn.data_type.INT32)))
    elif name.endswith("_cuda_graph"):
        getattr(g, name)(cudnn.create_handle(), {}, 0, 0)
    else:
        operator.attrgetter(name)(cudnn)(x, x, x)
    g.validate()


@pytest.mark.parametrize("name", LISTED)
def test_what_is_listed_is_refused_with_a_reason(name):
    with pytest.raises(
        cudnn.cudnnGraphNotSupportedError, match=r"out of scope|tridnn (has no|knows only)|only attention"
    ):
        use(name)


def test_what_is_refused_is_listed():
    refused = set(_METHODS)
    for name in _MEMBERS:
        try:
            use(name)
        except cudnn.cudnnGraphNotSupportedError:
            refused.add(name)
        except RuntimeError:  # a vector type or order that this tensor's sizes do not suit
            continue
    assert refused == {name for name in LISTED if name in _METHODS or name in _MEMBERS}
