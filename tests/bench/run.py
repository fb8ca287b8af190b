"""Run the benchmarks and print one Markdown table. Arguments pick parts: `run.py replay diff`."""

import sys
from importlib import import_module
from pathlib import Path

HERE = Path(__file__).parent


def main(parts):
    sys.path.append(str(HERE.parent))
    print("| Work | capkit | Yardstick | Ratio | Target |\n|---|--:|---|--:|---|", flush=True)
    for part in parts or sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py")):
        for row in import_module(f"bench_{part}").measure():
            ratio = row.capkit / row.yardstick
            target = "" if row.at_most is None else f"≤ {row.at_most:g}: {'met' if ratio <= row.at_most else 'MISSED'}"
            print(
                f"| {row.work} | {_figure(row.capkit)} {row.unit} | {_figure(row.yardstick)} {row.unit}, {row.against} "
                f"| {ratio:.3g} | {target} |",
                flush=True,
            )


def _figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


if __name__ == "__main__":
    main(sys.argv[1:])
