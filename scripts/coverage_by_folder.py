"""Prints the share of lines that ran in each folder of the package, from the data that `coverage run` has left."""

from collections import Counter
from pathlib import Path

from coverage import Coverage

PACKAGE = Path(__file__).resolve().parents[1] / "omni_sm_serve"
# The fast tier cannot import most of these.
NEED_THE_ENGINE = ("plugins/", "tiny/")

coverage = Coverage()
coverage.combine(strict=True)
coverage.save()
lines, missed = Counter(), Counter()
for file in sorted(PACKAGE.rglob("*.py")):
    _, statements, _, missing, _ = coverage.analysis2(str(file))
    first, *rest = file.relative_to(PACKAGE).parts
    folder = f"{first}/" if rest else "*.py"
    lines[folder] += len(statements)
    missed[folder] += len(missing)

rows = {folder: [folder] for folder in sorted(lines)}
rows[f"All but {' and '.join(NEED_THE_ENGINE)}"] = [folder for folder in lines if folder not in NEED_THE_ENGINE]
rows["All"] = list(lines)
print(f"{'Coverage':<28}{'Lines':>6}{'Missed':>8}{'Ran':>6}")
for title, folders in rows.items():
    total, gaps = (sum(counts[folder] for folder in folders) for counts in (lines, missed))
    print(f"{title:<28}{total:>6}{gaps:>8}{1 - gaps / total:>6.0%}")
print("For each line: .venvs/fast/bin/coverage report --show-missing")
