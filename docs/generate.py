"""Writes api.md and commands.md from the docstrings and the commands' help: `python docs/generate.py`.

A dataclass's field is explained by the comment beside it, or by a string on the line under it.
"""

import ast
import dataclasses
import inspect
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import click

import srdw_fast as sf
from srdw_fast.cli import main

NOTICE = "<!-- Written by `python docs/generate.py` from the source. Edit the source, not this page. -->"
WIDTH = 120
COMMON_METHODS = {"to_dict": "The result as plain data, ready for JSON."}


def pages() -> dict[str, str]:
    contents = {"api.md": api(), "commands.md": commands()}
    return {name: "\n\n".join([NOTICE, *filter(None, parts)]) + "\n" for name, parts in contents.items()}


def api() -> Iterator[str]:
    modules = dict(namespaces("sf", sf))
    yield "# Python reference"
    yield (
        "This page lists every public name, after `import srdw_fast as sf`. The [guides](../README.md) have examples,\n"
        "and the [glossary](glossary.md) explains the words."
    )
    yield "`__version__` is the installed version, and `verify_checkpoint` is another name for `verify`."
    yield table(
        ["Module", "For"], [[f"[`{name}`](#{name.replace('.', '')})", summary(one)] for name, one in modules.items()]
    )
    described: dict[int, Any] = {}
    for prefix, module in modules.items():
        yield f"## {prefix}"
        if module is sf.reference:
            yield f"{summary(module)} It has {', '.join(f'`{name}`' for name in public(module))}."
            continue
        # Functions first, then classes and constants.
        for name, value in sorted(public(module).items(), key=lambda item: not inspect.isfunction(item[1])):
            if not inspect.ismodule(value) and id(value) not in described:
                described[id(value)] = value
                yield f"### {prefix}.{name}"
                yield from describe(name, value, module)
    yield "## Other results"
    yield "The functions above return these. There is no need to import them."
    waiting = list(described.values())
    while waiting:
        for kind in returned(waiting.pop(0)):
            if id(kind) not in described:
                waiting.append(described.setdefault(id(kind), kind))
                yield f"### {kind.__name__}"
                yield from describe(kind.__name__, kind, sf)


def unexplained(page: str) -> list[str]:
    """The fields and properties whose row in the Python reference gives no meaning."""
    sections = (section.partition("\n") for section in page.split("\n### "))
    empty_row = re.compile(r"^\| `(\w+): .*` \|  \|$", re.MULTILINE)
    return [f"{title}.{name}" for title, _, body in sections for name in empty_row.findall(body)]


def returned(value: Any) -> Iterator[type]:
    """Our dataclasses in a function's result or in a dataclass's fields."""
    if inspect.isclass(value) and dataclasses.is_dataclass(value):
        hints = [field.type for field in dataclasses.fields(value) if not field.name.startswith("_")]
    else:
        hints = [value.__annotations__.get("return")] if inspect.isfunction(value) else []
    for hint in hints:
        hints += typing.get_args(hint)
        if inspect.isclass(hint) and dataclasses.is_dataclass(hint):
            yield hint


def namespaces(prefix: str, module: ModuleType) -> Iterator[tuple[str, ModuleType]]:
    yield prefix, module
    for name, value in public(module).items():
        if inspect.ismodule(value):
            yield from namespaces(f"{prefix}.{name}", value)


def public(module: ModuleType) -> dict[str, Any]:
    """What `__all__` lists, or else the functions and classes that the module defines."""
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return {name: getattr(module, name) for name in getattr(module, "__all__", own) if not name.startswith("_")}


def describe(name: str, value: Any, module: ModuleType) -> Iterator[str]:
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        yield constant(name, value, module)
        return
    source = textwrap.dedent(inspect.getsource(value))
    (node,) = ast.parse(source).body
    if isinstance(node, ast.FunctionDef):
        yield fenced(signature(name, node))
        yield ast.get_docstring(node) or ""
        return
    assert isinstance(node, ast.ClassDef) and isinstance(value, type)
    methods = [item for item in node.body if isinstance(item, ast.FunctionDef)]
    yield "".join(fenced(signature(name, method)) for method in methods if method.name == "__init__")
    bases = ", ".join(
        f"`{base.__name__}`" for base in value.__bases__ if base is not object and base.__name__[0] != "_"
    )
    yield ast.get_docstring(node) or ""
    yield bases and f"Derives from {bases}."
    rows = [*fields(value), *(member(method) for method in methods if not method.name.startswith("_"))]
    yield table(["Member", "Meaning"], rows)


def fields(kind: type) -> Iterator[list[str]]:
    for ancestor in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        source = textwrap.dedent(inspect.getsource(ancestor))
        (node,) = ast.parse(source).body
        assert isinstance(node, ast.ClassDef)
        for name, statement, meaning in assignments(node.body, source):
            if isinstance(statement, ast.AnnAssign) and not name.startswith("_"):
                yield [f"`{declaration(name, statement.annotation, default_in(statement.value))}`", meaning]


def default_in(value: ast.expr | None) -> ast.expr | None:
    match value:
        case ast.Call(ast.Name("field"), keywords=keywords):
            return next((keyword.value for keyword in keywords if keyword.arg == "default"), None)
    return value


def constant(name: str, value: Any, module: ModuleType) -> str:
    homes = (one for path, one in sorted(sys.modules.items()) if path.startswith(f"{module.__name__}."))
    for home in (one for one in homes if vars(one).get(name) is value):
        source = inspect.getsource(home)
        for found, statement, meaning in assignments(ast.parse(source).body, source):
            if found == name:
                shown = ast.unparse(statement)
                return f"`{shown if len(shown) < 80 else f'{name}: {type(value).__name__}'}` {meaning}".rstrip()
    raise LookupError(f"{module.__name__}.{name} is assigned nowhere")


def assignments(body: list[ast.stmt], source: str) -> Iterator[tuple[str, ast.stmt, str]]:
    """Each name assigned, with the string under it or else the comment beside it."""
    for statement, following in zip(body, [*body[1:], None], strict=True):
        match statement:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                meaning = source.splitlines()[statement.lineno - 1].partition("  # noqa")[0].partition("  # ")[2]
                match following:
                    case ast.Expr(ast.Constant(str(text))):
                        meaning = text
                yield name, statement, meaning and sentence(meaning)


def sentence(comment: str) -> str:
    """With a full stop, and with a capital unless it starts with a name such as uint8."""
    return re.sub(r"^[a-z]+\b", lambda word: word[0].capitalize(), comment.removesuffix(".")) + "."


def member(node: ast.FunctionDef) -> list[str]:
    decorators = " ".join(map(ast.unparse, node.decorator_list))
    shown = declaration(node.name, node.returns) if "property" in decorators else " ".join(signature(node.name, node))
    meaning = ast.get_docstring(node) or COMMON_METHODS.get(node.name, "")
    return [f"`{'classmethod ' * ('classmethod' in decorators)}{shown}`", meaning]


def signature(name: str, node: ast.FunctionDef) -> list[str]:
    """In pieces, between which a line may break."""
    arguments = node.args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    pieces = [declaration(a.arg, a.annotation, b) for a, b in zip(arguments.args, defaults, strict=True)]
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    named = [declaration(a.arg, a.annotation, b) for a, b in keywords if not a.arg.startswith("_")]
    if arguments.vararg:
        pieces.append(declaration(f"*{arguments.vararg.arg}", arguments.vararg.annotation))
    pieces += ["*"] * bool(named and not arguments.vararg) + named
    if arguments.kwarg:
        pieces.append(declaration(f"**{arguments.kwarg.arg}", arguments.kwarg.annotation))
    inside = ",\n".join(piece for piece in pieces if piece not in ("self", "cls"))
    return f"{name}({inside}) -> {annotation(node.returns)}".removesuffix(" -> None").split("\n")


def declaration(name: str, kind: ast.expr | None, default: ast.expr | None = None) -> str:
    return name + (f": {annotation(kind)}" if kind else "") + (f" = {ast.unparse(default)}" if default else "")


def annotation(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(str(quoted)):
            return quoted
    return ast.unparse(node) if node else "None"


def commands() -> Iterator[str]:
    found = list(leaves(click.Context(main, info_name="srdw-fast")))
    yield "# Command reference"
    yield (
        "`python -m srdw_fast` is the same as `srdw-fast`, and every command takes `--help`.\n"
        "[Checkpoints](checkpoints.md) says what `MODEL` may be, and\n"
        "[Protecting](../guide/protecting.md#commands) has the exit codes."
    )
    titles = [context.command_path.removeprefix("srdw-fast ") for context in found]
    links = [f"[`{title}`](#{title.replace(' ', '-')})" for title in titles]
    yield table(
        ["Command", "Does"], [[a, b.command.get_short_help_str(200)] for a, b in zip(links, found, strict=True)]
    )
    for title, context in zip(titles, found, strict=True):
        yield f"## {title}"
        yield fenced([context.command_path, *context.command.collect_usage_pieces(context)])
        for paragraph in inspect.cleandoc(context.command.help or "").split("\n\n"):
            yield f"```text{paragraph[1:]}\n```" if paragraph.startswith("\b") else paragraph
        options = (option for option in context.command.params if isinstance(option, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        yield table(["Option", "Meaning"], [[f"`{usage}`", meaning] for usage, meaning in records])


def leaves(context: click.Context) -> Iterator[click.Context]:
    if not isinstance(group := context.command, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        if (command := group.get_command(context, name)) and not command.hidden:
            yield from leaves(click.Context(command, context, name))


def summary(module: ModuleType) -> str:
    return " ".join((module.__doc__ or "").split("\n\n")[0].split())


def fenced(pieces: list[str]) -> str:
    lines = pieces[:1]
    for piece in pieces[1:]:
        lines[-1:] = [joined] if len(joined := f"{lines[-1]} {piece}") <= WIDTH else [lines[-1], f"    {piece}"]
    return "\n".join(["```text", *lines, "```"])


def table(headings: list[str], rows: list[list[str]]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *cells]) if rows else ""


if __name__ == "__main__":
    for page, text in pages().items():
        (Path(__file__).parent / "reference" / page).write_text(text, "utf-8")
        for name in unexplained(text):
            print(f"{name} needs a comment or a docstring")
