"""Print pip constraints that hold each dependency at the lowest version that we declare."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["dask"]:
    name, floor = requirement.split(">=")
    print(f"{name.partition('[')[0]}=={floor}")
