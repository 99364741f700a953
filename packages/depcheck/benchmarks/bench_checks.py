"""First and repeated checks beside their peers', in fresh interpreters among 250 distributions."""

import compileall
import statistics
import tempfile
from pathlib import Path

from testkit.bench import Report
from testkit.wheels import Environment, copy_packages

ROUNDS = 21
LIBRARIES = "depcheck", "packaging", "webencodings", "lightning_utilities", "typing_extensions"
# Timed inside the child, since starting Python costs more than what is measured.
FIRST = """
import time
start = time.perf_counter()
{}
time.perf_counter() - start
"""
REPEATED = """
import timeit
from depcheck import check
min(timeit.repeat(lambda: check({0!r}), number=200, repeat=50)) / 200
"""
OURS = "import depcheck; bool(depcheck.check({!r}))"
LIGHTNING = (
    "from lightning_utilities.core.imports import RequirementCache; bool(RequirementCache({!r}))"
)


def populate(env):
    """Install distributions with lists of files as long as real ones, the largest like torch's."""

    def add(name, module, version, files, **options):
        code = {f"{module}/part{number}.txt": "" for number in range(files)}
        env.add(name, version, code | {f"{module}/__init__.py": ""}, **options)

    for number in range(245):
        add(f"filler{number}", f"filler{number}", "1.0", 60)
    add("large", "large", "2.13.0+cpu", 12_000)
    add("numpy", "numpy", "2.3.0", 900)
    add("PyYAML", "yaml", "6.0.2", 40)
    add("unrelated", "odd", "1.0", 40)
    extra = [f"filler{number}>=1; extra == 'tune'" for number in range(6)]
    extra += [f"filler{number}>=1; extra == 'other{number % 9}'" for number in range(100)]
    add("ray", "ray", "2.50.0", 3000, requires=extra, extras=["tune"])
    compileall.compile_dir(env.site, quiet=2)


def first_times(report, env, title, contenders):
    """Return the median seconds of each contender's code. They take turns."""
    samples = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, code in contenders.items():
            samples[name].append(env.evaluate(FIRST.format(code)))
    times = {name: statistics.median(each) for name, each in samples.items()}
    report.figures(title, {name: f"{each * 1e3:.1f} ms" for name, each in times.items()})
    return times


def measure(report, env):
    baseline = "importlib.metadata, version()"
    contenders = {
        "import depcheck": "import depcheck",
        "and lazy_import": "import depcheck; depcheck.lazy_import('yaml', requirement='PyYAML>=6')",
        "and @requires": "import depcheck; depcheck.requires('PyYAML>=6')(lambda: None)",
        "and a check with no version": OURS.format("yaml"),
        baseline: "import importlib.metadata; importlib.metadata.version('PyYAML')",
    }
    times = first_times(report, env, "What reads no metadata", contenders)
    theirs = times.pop(baseline)
    report.at_least("the slowest, times faster than importlib", theirs / max(times.values()), 3)

    requirements = ["PyYAML", "absent", "numpy>=1", "numpy>=9", "large>=1", "ray[tune]>=2.43"]
    # Lightning knows only the distribution's name.
    requirements = {each: each for each in requirements}
    requirements |= {"yaml>=1": "PyYAML>=1", "odd>=1": "unrelated>=1"}
    for ours, theirs in requirements.items():
        contenders = {"depcheck": OURS.format(ours), "RequirementCache": LIGHTNING.format(theirs)}
        times = first_times(report, env, f"Import and a first check of {ours}", contenders)
        report.at_least("times faster", times["RequirementCache"] / times["depcheck"], 1)

    micros = {each: env.evaluate(REPEATED.format(each)) * 1e6 for each in requirements}
    report.figures("A repeated check", {name: f"{each:.1f} us" for name, each in micros.items()})
    report.at_most("slowest, in microseconds", max(micros.values()), 50)


def main():
    with tempfile.TemporaryDirectory() as folder:
        env = Environment(Path(folder))
        copy_packages(env.site, *LIBRARIES)
        populate(env)
        measure(Report(), env)


if __name__ == "__main__":
    main()
