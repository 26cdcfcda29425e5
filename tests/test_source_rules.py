"""Rules for the source that ruff and import-linter cannot hold."""

import ast
import configparser
import functools

from support import ROOT

PACKAGES = [ROOT / "rgcore", *(file.parent for file in ROOT.glob("plugins/*/rg_*/__init__.py"))]


@functools.cache
def nodes():
    files = [file for package in PACKAGES for file in package.rglob("*.py")]
    return [
        (str(file.relative_to(ROOT)), node)
        for file in files
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ClassDef | ast.Import | ast.ImportFrom)
    ]


def importers(package):
    found = set()
    for file, node in nodes():
        if isinstance(node, ast.Import):
            found |= {(file, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.add((file, node.module))
    return sorted({file for file, module in found if module.partition(".")[0] == package})


def test_nothing_imports_ctypes_or_a_bundled_plugin():
    assert importers("torch")
    assert importers("ctypes") == importers("_rg_bundled") == []


def test_every_class_has_a_sentence():
    classes = [(file, node) for file, node in nodes() if isinstance(node, ast.ClassDef)]
    lacking = [f"{file}: {node.name}" for file, node in classes if not ast.get_docstring(node)]
    assert classes and not lacking, "\n".join(lacking)


def test_import_linter_knows_every_plugin_and_example():
    settings = configparser.ConfigParser()
    settings.read(ROOT / ".importlinter")
    examples = [file.parent for file in ROOT.glob("examples/*/rg_*/__init__.py")]
    listed = settings["importlinter"]["root_packages"].split()
    assert set(listed) == {package.name for package in PACKAGES + examples}
