"""`lint-imports` checks the direction of imports, but cannot see those that go through a string."""

import ast
import graphlib
from importlib.util import find_spec
from pathlib import Path

from kvscrub.adapters.discovery import BUILT_IN


def test_even_through_strings_there_is_no_cycle_and_no_server_imports_a_test():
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

    imports["kvscrub.adapters.discovery"] |= {entry.module for entry in BUILT_IN}
    integrations = filter(None, (entry.load().integration for entry in BUILT_IN))
    imports["kvscrub.integration.selection"] |= {name.partition(":")[0] for name in integrations}

    assert "kvscrub.ascend.integration.vendor" in imports["kvscrub.integration.selection"]
    assert "kvscrub.commands.check.program" in imports["kvscrub.commands.check.command"]
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert set(order) >= imports.keys()

    of_server = {module for module in imports if module.startswith("kvscrub.plugin")}
    for module in reversed(order):
        if module in of_server:
            # A back end only names its own tests.
            of_server |= imports[module] - {"kvscrub.ascend.conformance"}
    assert "kvscrub.ascend.vendor" in of_server
    not_for_servers = {"bench", "commands", "conformance", "harness"}
    assert not [module for module in of_server if not_for_servers & set(module.split("."))]
