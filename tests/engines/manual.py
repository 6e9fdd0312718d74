"""The manual's recipes, to be run as they are printed."""

import ast
import re

import kvscrub
from tests.engines.host import ROOT


def run_recipe(heading, **names):
    """Returns a coroutine if the recipe awaits."""
    section = (ROOT / "docs" / "operations.md").read_text().partition(f"### {heading}")[2]
    source = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    code = compile(source, heading, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return eval(code, {"kvscrub": kvscrub, **names})
