"""Finds the packages and entry points in plugins/, so that no plugin has to be listed here.

A folder there with a pyproject.toml of its own can also be installed alone. The root distribution
bundles it under a private name, so that the two copies never share a file. A folder without one is
an application, which ships only here, under its own name.
"""

from pathlib import Path

from setuptools import find_namespace_packages, setup

PRIVATE = "_rg_bundled"

folders = {"rgcore": Path("rgcore"), f"{PRIVATE}.specs": Path("specs")}
bundled = []
for front in sorted(Path("plugins").glob("*/rg_*/__init__.py")):
    package_folder = front.parent
    plugin_folder = package_folder.parent
    package = package_folder.name
    if (plugin_folder / "pyproject.toml").exists():
        package = f"{PRIVATE}.{package}"
    folders[package] = package_folder
    bundled.append(f"{plugin_folder.name} = {package}")

packages = []
for package, folder in folders.items():
    packages.append(package)
    for subpackage in find_namespace_packages(str(folder), exclude=["*__pycache__"]):
        packages.append(f"{package}.{subpackage}")

setup(
    packages=packages,
    package_dir={package: folder.as_posix() for package, folder in folders.items()},
    entry_points={
        "console_scripts": ["rg = rgcore.cli:main", "rgcore = rgcore.cli:main"],
        # A plugin installed on its own, in the group "rgcore", replaces the one of its name here.
        "rgcore.bundled": bundled,
    },
)
