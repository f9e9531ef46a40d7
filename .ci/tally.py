"""Prints the closing line of a CI run. Usage: tally.py FAILED_STAGES JUNIT_REPORT..."""

import sys
from pathlib import Path
from xml.etree import ElementTree

reports = [path for path in map(Path, sys.argv[2:]) if path.exists()]
cases = [{child.tag for child in case} for path in reports for case in ElementTree.parse(path).iter("testcase")]
failed = sum(bool(tags & {"failure", "error"}) for tags in cases)
skipped = sum("skipped" in tags for tags in cases)
# A stage can fail without any test failing, as when the build or a linter does.
print(f"{len(cases) - failed - skipped} passed, {max(failed, int(sys.argv[1]))} failed, {skipped} skipped")
