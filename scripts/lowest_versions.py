"""Prints the lower bounds in pyproject.toml as exact pins, one to a line, with Python's first."""

import re
import tomllib
from pathlib import Path

LOWER_BOUND = re.compile(r"([\w.-]+).*?>=\s*([\w.]+)")


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = [f"python{project['requires-python']}", *project["dependencies"]]
    for extra in project["optional-dependencies"].values():
        requirements += extra
    for requirement in requirements:
        if bound := LOWER_BOUND.match(requirement):
            print(f"{bound[1]}=={bound[2]}")


if __name__ == "__main__":
    main()
