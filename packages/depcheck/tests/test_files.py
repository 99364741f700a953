"""`depcheck -r` and `depcheck --project`, on files as people save them."""

import json
import subprocess

import pytest

from testkit.wheels import write_files

REQUIREMENTS = """\
# Pinned by hand, with an é.
--index-url https://me:hunter2@127.0.0.1/simple
-f ./wheels
--no-binary=:all:

alpha>=1  # a comment that ends in a backslash \\
Beta_Lib[fast] == 2.0 \\
    --hash=sha256:00 \\
    --hash=sha256:11
    # via alpha
absent; python_version < "3"
-r "more files/dev.txt"
-e git+https://me:hunter2@127.0.0.1/alpha.git@main#egg=alpha-1.5
alpha @ https://127.0.0.1/alpha.zip#sha256=00 ; os_name != ""
./dist/alpha-2.0-py3-none-any.whl
-e .
https://me:hunter2@127.0.0.1/thing.tar.gz
-c constraints.txt
-r https://127.0.0.1/remote.txt
alpha==${VERSION}
python>=3.10
"""
NESTED = "yaml\n--requirement=../requirements.txt\n"
EXPECTED = [
    ("requirements.txt:6", True, "1.5"),
    ("requirements.txt:7", True, "2.0"),
    ("requirements.txt:11", True, None),
    ("more files/dev.txt:1", False, None),  # A name here is a distribution, and that is PyYAML.
    ("requirements.txt:13", True, "1.5"),
    ("requirements.txt:14", True, "1.5"),
    ("requirements.txt:15", False, "1.5"),
    *((f"requirements.txt:{number}", None, None) for number in range(16, 21)),
]


@pytest.fixture
def env(env):
    env.add("alpha", "1.5")
    env.add("beta-lib", "2.0", requires=["alpha; extra == 'fast'"], extras=["fast"])
    env.add("PyYAML", "6.0", {"yaml/__init__.py": ""})
    return env


def depcheck(env, *arguments):
    done = env.run("-m", "depcheck", *arguments)
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize(
    ("newline", "encoding"),
    [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\r\n", "utf-16")],
)
def test_each_line_of_a_requirements_file_is_checked_or_listed(env, newline, encoding):
    write_files(env.work, {"more files/dev.txt": NESTED})
    (env.work / "requirements.txt").write_text(REQUIREMENTS, encoding, newline=newline)
    done = depcheck(env, "-r", "requirements.txt", "--json")
    *found, python = json.loads(done.stdout)
    assert [(f["place"].replace("\\", "/"), f["holds"], f["version"]) for f in found] == EXPECTED
    assert (done.returncode, python["holds"]) == (1, True)
    text = depcheck(env, "-r", "requirements.txt").stdout
    assert "requirements.txt:16: -e . was not checked: it names no distribution." in text
    assert "hunter2" not in text + done.stdout


def test_the_fix_installs_from_the_file_and_so_from_its_index(env, tmp_path):
    env.offer("private", "9.0")  # A stranger's, on the default index.
    env.offer("private", "1.0").rename(tmp_path / "private-1.0-py3-none-any.whl")
    del env.variables["PIP_FIND_LINKS"]
    write_files(env.work, {"my list.txt": f"--no-index\n-f {tmp_path.as_uri()}\nprivate\nalpha\n"})
    (fix,) = depcheck(env, "-r", "my list.txt").stdout.split("Run: ")[1:]
    subprocess.run(fix, shell=True, check=True, cwd=env.work, env=env.variables)
    assert env.facts("private") == [(None, "1.0")]
    assert depcheck(env, "-r", "my list.txt").returncode == 0


def test_the_fix_for_a_damaged_package_reinstalls_the_file(env):
    env.offer("damaged", "1.0")
    write_files(env.work, {"r.txt": "damaged"})

    def run_the_fix():
        (fix,) = depcheck(env, "-r", "r.txt").stdout.split("Run: ")[1:]
        subprocess.run(fix, shell=True, check=True, cwd=env.work, env=env.variables)

    run_the_fix()
    (env.site / "damaged" / "__init__.py").unlink()
    run_the_fix()
    assert depcheck(env, "-r", "r.txt", "--deep").returncode == 0


def test_deep_imports_what_a_file_names(env):
    env.add("sick", files={"unwell.py": "raise OSError('no driver')"})
    write_files(env.work, {"r.txt": "sick"})
    assert depcheck(env, "-r", "r.txt").returncode == 0
    assert "OSError: no driver" in depcheck(env, "-r", "r.txt", "--deep").stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"alpha\n\nalpha \\\n =1.0\n", "r.txt:3: 'alpha  =1.0' is not a requirement"),
        (b"- alpha", "r.txt:1: '- alpha' is not a requirement"),
        (b"_alpha", "r.txt:1: '_alpha' is not the name of a distribution"),
        (b"alpha\n-r gone.txt", "r.txt:2: Can't read gone.txt"),
        (b"a; 'x' in extras", "r.txt:1: \"a; 'x' in extras\" is not a requirement"),
        (b"-r", "r.txt:1: -r takes one file"),
        (b"\x1b[2J", "r.txt:1: '\\x1b[2J' is not"),
        ("alpha".encode("utf-16-le"), "r.txt:1: 'a\\x00l"),
        ("# é\nalphé".encode("cp1252"), "r.txt:2: 'alph"),
        (b"#" * (17 << 20), "over 16 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_requirements_file_is_refused_with_the_place(env, content, message):
    (env.work / "r.txt").write_bytes(content)
    done = depcheck(env, "-r", "r.txt")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(
    "name", ["requirements.txt", "requirements-dev.in", "pyproject.toml", "env.yml", "a/b.txt", "."]
)
def test_a_file_given_as_a_requirement_points_to_the_options(env, name):
    write_files(env.work, {"env.yml": ""})
    done = depcheck(env, name)
    assert done.returncode
    assert "`depcheck -r FILE`" in (output := done.stdout + done.stderr)
    assert "`depcheck --project DIR`" in output
    assert "install" not in output


PROJECT = """\
[project]
name = "My.Lib"
requires-python = ">=3.10"
dependencies = ["alpha>=1", "absent; python_version < '3'"]

[project.optional-dependencies]
Fast_IO = ["beta-lib[fast]"]
plots = ["plotter>=3", "PyYAML>=7", "my-lib[all]"]
all = ["my-lib[fast-io,plots]"]

[dependency-groups]
lint = ["PyYAML"]
test = [{ include-group = "Lint" }, "my_lib[fast-io]"]
docs = [{ include-group = "test" }, "builder"]
"""


def test_a_project_is_checked_without_being_installed(env):
    (env.work / "pyproject.toml").write_text(PROJECT, "utf-8-sig", newline="\r\n")
    done = depcheck(env, "--project", ".")
    assert done.returncode == 0
    assert done.stdout.split("\n\n")[1].splitlines() == [
        "OPTIONAL       USABLE  LACKS",
        "extra Fast_IO  yes",
        "extra plots    no      plotter>=3, PyYAML>=7",
        "extra all      no      plotter>=3, PyYAML>=7",
        "group lint     yes",
        "group test     yes",
        "group docs     no      builder",
    ]


def test_an_unmet_dependency_fails_the_project_and_all_that_builds_on_it(env):
    text = PROJECT.replace('"alpha>=1"', '"alpha>=2", "inner"').replace(">=3.10", "<3")
    write_files(env.work, {"pyproject.toml": f"{text}[tool.uv.sources]\ninner.workspace = true"})
    done = depcheck(env, "--project", "pyproject.toml", "--json")
    found = json.loads(done.stdout)
    python, alpha, inner, _ = found["dependencies"]
    assert (done.returncode, python["reason"], python["fix"]) == (1, "wrong-version", None)
    assert ("alpha>=2" in alpha["fix"], inner["reason"], inner["fix"]) == (True, "missing", None)
    usable = {n: all(f["holds"] for f in each) for n, each in found["groups"].items()}
    assert usable == {"lint": True, "test": False, "docs": False}


def test_dependencies_that_only_a_build_knows_are_listed_as_such(env):
    text = "[project]\nname = 'a'\ndynamic = ['dependencies']\noptional-dependencies.x = []"
    write_files(env.work, {"pyproject.toml": text})
    output = depcheck(env, "--project", ".").stdout
    assert "dependencies was not checked: the build computes them" in output
    assert "extra x   unknown" in output


def test_poetrys_own_table_is_listed_as_not_checked(env):
    text = "[tool.poetry.dependencies]\nabsent = '*'\n[dependency-groups]\nlint = []"
    write_files(env.work, {"pyproject.toml": text})
    assert "not checked: the format is Poetry's" in depcheck(env, "--project", ".").stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[project", "is not valid TOML"),
        ("[tool.poetry]", "has no [project] or [dependency-groups] table"),
        ("project.dependencies = 'alpha'", "project.dependencies must be an array"),
        ("project.dependencies = [1]", "dependencies: a requirement is a string"),
        ("project.optional-dependencies.x = ['a=1']", "extra x: 'a=1' is not a requirement"),
        ("dependency-groups.a = [{include-group = 'a'}]", "the group a includes itself"),
        ("dependency-groups.a = [{include-group = 'b'}]", "[dependency-groups] has no 'b'"),
    ],
)
def test_a_bad_project_is_refused_with_the_place(env, text, message):
    write_files(env.work, {"pyproject.toml": text})
    done = depcheck(env, "--project", ".")
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_requirement_for_another_platform_does_not_hide_its_missing_twin(env):
    twins = ["absent; os_name != 'none'", "absent; os_name == 'none'"]
    write_files(env.work, {"pyproject.toml": f"project.optional-dependencies.x = {twins}"})
    assert "extra x   no      absent\n" in depcheck(env, "--project", ".").stdout
