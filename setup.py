"""Build lap_nb from the metadata in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(interpolation=None)
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
# Sweeps and figures execute notebooks, so an installed copy carries them, and the manual that they link to.
carried = {"lap_nb.notebooks": "nbs", "lap_nb.notebooks.docs": "docs"}

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"],
    author=settings["author"],
    license=settings["license"],
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["lap_nb", "lap_nb.*"]) + list(carried),
    package_dir=carried,
    package_data={
        "lap_nb": ["py.typed", "assets/*.json", "assets/*/*.json", "assets/*/*.csv"],
        "lap_nb.notebooks": ["**/*.ipynb"],
        "lap_nb.notebooks.docs": ["**/*.md", "**/*.png"],
    },
    include_package_data=False,
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("vlm", "dev")},
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
