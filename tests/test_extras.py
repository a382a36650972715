import ast
import sys
from pathlib import Path

import pytest

import srdw_fast as sf
from srdw_fast.extras import require

OPTIONAL = {"matplotlib", "onnx", "timm", "torchvision", "transformers"}


def test_a_submodule_is_returned():
    assert require("xml.dom").__name__ == "xml.dom"


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(sf.InputError, match=r"^a figure needs .* pip install matplotlib$"):
        require("matplotlib.pyplot", "a figure")


def test_a_broken_package_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import its_own_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="its_own_dependency"):
        require("broken")


def run_time_imports(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module or ""
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from run_time_imports(child)


def test_optional_packages_are_imported_only_through_require():
    assert not [
        (path.name, name)
        for path in (Path(__file__).parents[1] / "srdw_fast").rglob("*.py")
        for name in run_time_imports(ast.parse(path.read_text()))
        if name.partition(".")[0] in OPTIONAL
    ]
