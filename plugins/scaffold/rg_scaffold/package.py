"""Writes a new plugin: a package with one working component, a spec and tests.

Each kind has a template, whose blocks hold what is special to that kind, such as its config class.
package.jinja has a block for each file of the package, and puts those parts in their places.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2

from rgcore import InputError, suggest
from rgcore.seams.commands import PLUGIN_API
from rgcore.seams.specs import Registry

MAX_NAME_LENGTH = 60
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*")
_RESERVED = ("none", "builtin", "local")
_VARIANTS = {"model-spectrum": "spectrum"}  # the further templates of a kind


def write_plugin(
    kind: str, name: str, registry: Registry, host_commands: Collection[str]
) -> list[Path]:
    """Write the package in a new folder of its name, and return its files."""
    _check_kind(kind, registry)
    template = kind
    kind = _VARIANTS.get(template, template)
    _check_name(kind, name, registry, host_commands)
    folder = Path(name)
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Choose another name, or move it away.")

    written = []
    for place, text in _render_files(template, kind, name, registry.kinds[kind].hook).items():
        file = folder / place
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
        written.append(file)
    return written


def _check_kind(kind: str, registry: Registry) -> None:
    templates = {file.stem for file in Path(__file__).with_name("templates").iterdir()}
    kinds = templates & {*registry.kinds, *_VARIANTS}
    if kind not in kinds:
        raise InputError(f'There is no template for the kind "{kind}". {suggest(kind, kinds)}')


def _check_name(kind: str, name: str, registry: Registry, host_commands: Collection[str]) -> None:
    """The name serves for the folder, the package, the plugin and the component."""
    if not _NAME.fullmatch(name) or len(name) > MAX_NAME_LENGTH:
        raise InputError(f'"{name}" cannot name a plugin. Use a plain word, such as my-{kind}.')

    taken = {*_RESERVED, *registry.names(kind)}
    taken.update(plugin.name for plugin in registry.plugins)
    if kind == "command":
        taken.update(host_commands)
    if name.lower().replace("_", "-") in taken:
        raise InputError(f'"{name}" is taken by something that is installed. Choose another name.')


def _render_files(template: str, kind: str, name: str, hook: str) -> dict[str, str]:
    """The text of each file, by its path within the package's folder."""
    words = re.split(r"[-_]", name.lower())
    module = "_".join(["rg", *words])
    variables = {
        "kind": kind,
        "template": template,
        "name": name,
        "module": module,
        "cls": "".join(word.capitalize() for word in words) + "Config",
        "hook": hook,
        "api": PLUGIN_API,
    }
    parts = {block: text.rstrip() for block, text in _render_blocks(template, variables).items()}
    blocks = _render_blocks("package", variables | {"parts": parts})

    files = {
        "pyproject.toml": blocks["pyproject"],
        "README.md": blocks["readme"],
        "spec.toml": blocks["spec"],
        f"{module}/__init__.py": blocks["front"],
        f"tests/test_{module}.py": blocks["tests"],
    }
    if "code" in parts:
        files[f"{module}/component.py"] = parts["code"] + "\n"
    return files


def _render_blocks(template_name: str, variables: dict[str, Any]) -> dict[str, str]:
    """Each block of a template by itself."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rg_scaffold"),
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    template = environment.get_template(f"{template_name}.jinja")
    context = template.new_context(variables)
    return {block: "".join(render(context)) for block, render in template.blocks.items()}
