"""Writes a new plugin: a package with one working component, a spec and tests."""

import re
from pathlib import Path

import jinja2

from rgcore.base.errors import InputError, suggest
from rgcore.plugin.hooks import API_ADDITIONS, API_VERSION
from rgcore.plugin.registry import Registry

_RESERVED = ("none", "builtin", "local")


def write_plugin(kind: str, name: str, registry: Registry, commands: list[str]) -> list[Path]:
    templates = {file.stem for file in Path(__file__).with_name("templates").iterdir()}
    kinds = templates & registry.kinds.keys()
    if kind not in kinds:
        raise InputError(f'There is no template for the kind "{kind}". {suggest(kind, kinds)}')
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name) or len(name) > 60:
        raise InputError(f'"{name}" cannot name a plugin. Use a plain word, such as my-{kind}.')
    taken = [*_RESERVED, *registry.names(kind), *(plugin.name for plugin in registry.plugins)]
    if name.lower().replace("_", "-") in [*taken, *(commands if kind == "command" else ())]:
        raise InputError(f'"{name}" is taken by something that is installed. Choose another name.')
    folder = Path(name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose another name, or move it away.")
    words = re.split(r"[-_]", name.lower())
    module = "_".join(["rg", *words])
    facts = {
        "kind": kind,
        "name": name,
        "module": module,
        "cls": "".join(map(str.capitalize, words)) + "Config",
        "hook": registry.kinds[kind].hook,
        "api": (API_VERSION, API_ADDITIONS),
    }
    loader = jinja2.PackageLoader("rg_scaffold")
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    template = environment.get_template(f"{kind}.jinja")
    context = template.new_context(facts)
    parts = {block: "".join(render(context)).rstrip() for block, render in template.blocks.items()}
    shared = environment.get_template("package.jinja")
    context = shared.new_context(facts | {"parts": parts})
    places = {
        "pyproject": "pyproject.toml",
        "readme": "README.md",
        "spec": "spec.toml",
        "front": f"{module}/__init__.py",
        "tests": f"tests/test_{module}.py",
    }
    files = {place: "".join(shared.blocks[block](context)) for block, place in places.items()}
    if "code" in parts:
        files[f"{module}/component.py"] = parts["code"] + "\n"
    for place, text in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(text, encoding="utf-8")
    return [folder / place for place in files]
