import ast
import subprocess
import sys
from pathlib import Path

import srdw_fast as sf

LAYERS = [
    {"errors", "_native", "text"},
    {"extras", "files", "progress"},
    {"keys", "staging", "ops"},
    {"reference", "checkpoints", "marks", "matching"},
    {"protection"},
    {"release"},
    {"vision"},
    {"transfer"},
    {"srdw", "hidden"},
    {"attacks"},
    {"reproduction"},
    {"cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_point_down():
    root, upward = Path(__file__).parents[1] / "srdw_fast", []
    for path in root.rglob("*.py"):
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for package, *rest in imported(path):
            if package == "srdw_fast" and rest[:1] != [own] and own != "cli":
                upward += [(str(path), rest)] * (not rest or LEVELS.get(rest[0], len(LAYERS)) >= LEVELS[own])
    assert not upward


def test_importing_is_lazy_and_every_public_name_resolves():
    code = "import sys, srdw_fast; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(sf, name) is not None for name in sf.__all__)
