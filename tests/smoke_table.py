"""The table with which the smoke tests end, for pasting into a bug report."""

import re
from collections import defaultdict

from common.display.report import versions
from common.support.table import table


def from_reports(reports_by_outcome):
    """A row for each test of test_smoke.py and a column for each device. Or "" if none ran."""
    cells, devices = defaultdict(lambda: defaultdict(list)), {}
    for outcome in ("passed", "skipped", "failed", "error"):
        for report in reports_by_outcome.get(outcome, ()):
            if parts := re.search(r"test_smoke.py::test_(\w+)\[(\w+)-?(.*)\]", report.nodeid):
                test, device, case = parts.groups()
                cells[test.replace("_", " ")][device].append((outcome, case))
                devices[device] = dict(report.user_properties).get("name", devices.get(device))
    if not cells:
        return ""
    present = [device for device, name in devices.items() if name]
    rows = [[test, *(_verdict(by[device]) for device in present)] for test, by in cells.items()]
    lines = [", ".join(f"{name} {version}" for name, version in versions().items())]
    lines += ["; ".join(f"{device}: {name or 'absent'}" for device, name in devices.items())]
    return "\n".join([*lines, "", table(["Smoke test", *present], rows)])


def _verdict(results):
    ran = [(outcome, case) for outcome, case in results if outcome != "skipped"]
    if failed := [case for outcome, case in ran if outcome != "passed"]:
        return f"FAILED {', '.join(failed)}".strip()
    return f"{len(ran)} passed" if ran else "skipped"
