"""The alerts, on the made-up series of `alerts.yaml`. `test_server.py` has real ones."""

import re
import subprocess
from pathlib import Path

from tests.deploy.kit import RULES, read_yaml, tool
from tests.engines.host import ROOT


def test_each_alert_fires_when_it_should_and_only_then():
    cases = Path(__file__).with_name("alerts.yaml")
    subprocess.run([tool("promtool"), "test", "rules", cases], check=True)


def test_each_alert_points_to_a_section_that_exists():
    (group,) = read_yaml(RULES)["groups"]
    for rule in group["rules"]:
        page, anchor = rule["annotations"]["runbook"].split("#")
        headings = re.findall(r"^#+ (.*)", (ROOT / page).read_text().lower(), re.MULTILINE)
        assert anchor in [heading.strip("`").replace(" ", "-") for heading in headings]
