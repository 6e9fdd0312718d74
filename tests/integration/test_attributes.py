import ast

from tests.engines.host import ROOT

FOLDERS = ("kvscrub/plugin", "kvscrub/integration", "ascend")
HOME_OF_PROBES = ROOT / "kvscrub/integration/attributes.py"
TABLES_OF_PROBES = [
    ROOT / "kvscrub/plugin/compat/connector_probes.py",
    ROOT / "kvscrub/plugin/compat/entry_points.py",
    ROOT / "kvscrub/plugin/compat/probes.py",
    ROOT / "ascend/integration/probes.py",
]


def files_that_call(is_wanted):
    return {
        path
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and is_wanted(ast.unparse(node.func), len(node.args))
    }


def test_only_a_probe_tolerates_a_missing_attribute():
    """Any other `hasattr`, or `getattr` with a default, would go on answering after a rename."""
    tolerant = files_that_call(lambda *call: call in {("hasattr", 2), ("getattr", 3)})
    assert tolerant == {HOME_OF_PROBES}


def test_every_probe_is_in_a_table_that_is_checked_against_the_source():
    assert files_that_call(lambda name, _: name == "Probe") == set(TABLES_OF_PROBES)
