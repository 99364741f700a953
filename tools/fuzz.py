"""Fuzz one of ckptio's parsers with atheris: `fuzz.py TARGET FOLDER [LIBFUZZER_FLAG...]`.

FOLDER keeps the corpus between runs. An input that fails is written among the tests' inputs.
"""

import sys
from pathlib import Path

import atheris

FINDINGS = Path(__file__).resolve().parent.parent / "packages/ckptio/tests/format/fuzzed"


def main(name: str, folder: str, *flags: str) -> None:
    with atheris.instrument_imports(include=["ckptio"]):
        from testkit.parsers import targets

    target = targets()[name]
    (corpus := Path(folder, name)).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = "-timeout=20", "-rss_limit_mb=4096", f"-artifact_prefix={FINDINGS}/{name}-"
    atheris.Setup([sys.argv[0], str(corpus), *limits, *flags], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
