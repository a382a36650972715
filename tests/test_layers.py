import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import srdw_fast as sf
from srdw_fast.stored import magic

# Lowest first. Packages on one line may not import each other. "__init__" is the public names: `import srdw_fast`.
# Two layouts lie below the rest of `stored`: the owner's files must be recognised before anything is written.
LAYERS = [
    {"errors", "_native", "results", "text"},
    {"tables", "stored.magic"},
    {"stored.key_file"},
    {"owners"},
    {"devices", "extras", "files", "progress"},
    {"keys", "staging", "ops"},
    {"stored"},
    {"reference", "checkpoints", "marks", "matching"},
    {"protection"},
    {"release"},
    {"forensics"},
    {"vision"},
    {"transfer"},
    {"srdw", "hidden"},
    {"attacks"},
    {"reproduction"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports_in(root):
    """The package's modules that each of its modules imports, anywhere in the file."""
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (*root.rglob("*.py"), *root.rglob("*.pyi"))
    }
    graph = {}
    for module, path in paths.items():
        package, found = ".".join(path.parent.relative_to(root.parent).parts), set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                home = resolve_name("." * node.level + (node.module or ""), package)
                found.update(name if (name := f"{home}.{alias.name}") in paths else home for alias in node.names)
        graph[module] = found & paths.keys()
    return graph


def layer(module):
    inner = module.removeprefix("srdw_fast.")
    return inner if inner in LEVELS else [*module.split("."), "__init__"][1]


def upward(graph):
    return [
        (module, other)
        for module, others in graph.items()
        for other in others
        if layer(module) != layer(other) and LEVELS[layer(module)] <= LEVELS[layer(other)]
    ]


@pytest.fixture(scope="module")
def graph():
    return imports_in(Path(__file__).parents[1] / "srdw_fast")


@pytest.fixture
def graph_with(tmp_path):
    def build(sources):
        empty = [
            "__init__.py",
            "__main__.py",
            "cli/__init__.py",
            "marks/__init__.py",
            "marks/seal/sealing.py",
            "ops/tensors/table.py",
        ]
        for name, source in (dict.fromkeys(empty, "") | sources).items():
            (tmp_path / "srdw_fast" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "srdw_fast" / name).write_text(source)
        return imports_in(tmp_path / "srdw_fast")

    return build


def test_the_layers_list_every_package(graph):
    assert set(map(layer, graph)) == LEVELS.keys()


def test_imports_point_down(graph):
    assert not upward(graph)


def test_no_modules_import_each_other_in_a_circle(graph):
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("ops/tensors/table.py", "import srdw_fast.marks.seal.sealing"),
        ("ops/tensors/table.py", "from srdw_fast import marks"),
        ("ops/tensors/table.py", "from srdw_fast.marks.seal.sealing import plan"),
        ("ops/tensors/table.py", "from ... import marks"),
        ("ops/tensors/table.py", "from ...marks.seal.sealing import plan"),
        ("ops/__init__.py", "from ..marks import seal"),
        ("ops/tensors/table.py", "def late():\n    from srdw_fast.marks import seal"),
        ("ops/tensors/table.py", "if TYPE_CHECKING:\n    from srdw_fast.marks import seal"),
        ("ops/tensors/table.py", "import srdw_fast as sf"),
        ("ops/tensors/table.py", "from srdw_fast import Key"),
        ("keys.py", "from .ops.tensors import table"),
        ("stored/record.py", "from srdw_fast import marks"),
        ("stored/key_file.py", "from srdw_fast.ops.tensors import table"),
        ("matching/units.py", "from srdw_fast import marks"),
        ("checkpoints/parts.py", "from srdw_fast import marks"),
        ("__init__.py", "from . import cli"),
        ("cli/__init__.py", "import srdw_fast.__main__"),
    ],
)
def test_an_upward_or_sideways_import_is_found(graph_with, name, source):
    assert len(upward(graph_with({name: source}))) == 1


def test_a_circle_inside_one_package_is_found(graph_with):
    graph = graph_with(
        {"marks/seal/sealing.py": "from . import tags", "marks/seal/tags.py": "from .sealing import plan"}
    )
    assert not upward(graph)
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()


def test_each_magic_number_stands_once():
    sources = [path.read_text("utf-8") for path in (Path(__file__).parents[1] / "srdw_fast").rglob("*.py")]
    words = [value for name, value in vars(magic).items() if name.isupper()]
    for word in (word.decode() if isinstance(word, bytes) else word for word in words):
        assert sum(source.count(f'"{word}"') for source in sources) == 1, word


def test_importing_is_lazy_and_every_public_name_resolves():
    code = "import sys, srdw_fast; sys.exit(bool({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert all(getattr(sf, name) is not None for name in sf.__all__)
