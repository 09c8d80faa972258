"""Print the oldest version that pyproject.toml allows of each dependency, and of pytest."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
wanted = [*project["dependencies"], *extras["serve"], *extras["import"], *extras["dev"]]
for requirement in wanted:
    if lowest := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{lowest[1]}=={lowest[2]}")
