import ast
from pathlib import Path

import pytest
import torch
from torch import nn

from srdw_fast.ops import torch_private

PACKAGE = Path(__file__).parents[2] / "srdw_fast"
HOME = PACKAGE / "ops" / "torch_private.py"
# Private attributes of torch's objects, which no import gives away.
ATTRIBUTES = {"_orig_mod", "_schema", *(name for name in dir(nn.Module()) if name.startswith("_"))}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """The names in pickles, which are only compared as text, are no use of torch."""
    nodes, imported, names, found = list(ast.walk(ast.parse(source))), {}, set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.name if isinstance(node, ast.Import) else f"{node.module}.{alias.name}"
                imported[alias.asname or alias.name] = name
                names.add(name)
    for node in nodes:
        match node:
            case ast.Attribute(attr=attribute):
                first, _, rest = ast.unparse(node).partition(".")
                names.add(f"{imported.get(first, first)}.{rest}".partition("(")[0])
                if attribute in ATTRIBUTES and is_private(attribute) and first != "self":
                    found.add(attribute)
            case ast.Subscript(value=ast.Attribute(attr="modules"), slice=ast.Constant(value=str(name))):
                names.add(name)
            case ast.Compare(left=ast.Constant(value=str(name)), comparators=[ast.Attribute(attr="modules")]):
                names.add(name)
    return found | {name for name in names if name.startswith("torch.") and any(map(is_private, name.split(".")))}


def test_private_names_of_torch_stand_in_one_file():
    found = {path: names for path in PACKAGE.rglob("*.py") if (names := private_names(path.read_text("utf-8")))}
    assert found.pop(HOME)
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C._cuda_releasePool(0, pool)",
        "import torch._dynamo",
        "import torch.distributed as dist; dist._functional_collectives",
        "from torch import nn; nn.modules.batchnorm._BatchNorm",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "from torch.utils._pytree import tree_leaves",
        "sys.modules['torch._dynamo.eval_frame']",
        "'torch._dynamo' in sys.modules",
        "model._modules",
    ],
)
def test_a_private_name_is_found(source):
    assert private_names(source)


def test_operations_are_watched_with_their_arguments_named():
    seen, left, right = [], torch.ones(2), torch.ones(2)
    with torch_private.watching_operations(lambda *call: seen.append(call)):
        total = torch.add(left, right, alpha=2)
    [(operation, arguments, output)] = seen
    assert operation is torch.ops.aten.add.Tensor
    assert list(arguments) == ["self", "other", "alpha"]
    assert torch.equal(output, total)


def test_torch_still_has_the_names_that_only_a_failed_capture_reaches():
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text("utf-8")
    used = {name.rpartition(".")[2] for name in private_names(HOME.read_text("utf-8")) if "._C._" in name}
    assert used
    assert all(f"def {name}(" in stubs for name in used)
