"""`lint-imports` checks the direction of imports, but cannot see those that go through a string."""

import ast
import graphlib
from importlib.util import find_spec
from pathlib import Path


def test_there_is_no_cycle_even_through_the_modules_that_strings_name():
    # Imported here, so that a GPU host without the lint tools can still collect the tests.
    import grimp

    graph = grimp.build_graph("kvscrub", "kvscrub.cuda", cache_dir=None)
    # The bare name is the distribution's and the logger's too.
    modules = graph.modules - {"kvscrub"}
    imports = {}
    for module in graph.modules - {"kvscrub.cuda"}:
        tree = ast.parse(Path(find_spec(module).origin).read_text())
        strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        imports[module] = graph.find_modules_directly_imported_by(module) | (strings & modules)

    assert "kvscrub.cuda.vendor" in imports["kvscrub.adapters.selection"]
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert set(order) >= imports.keys()
