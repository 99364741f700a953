"""After an upgrade in a running process, the version that is imported counts."""

import pytest

SOURCES = {
    "spelled out": "__version__ = '{}'",
    "computed": "import importlib.metadata as m; __version__ = m.version('acme')",
    "absent": "",
}


@pytest.mark.parametrize("kind", SOURCES)
def test_an_upgrade_of_an_imported_package_asks_for_a_restart(env, kind):
    old = env.add("acme", "1.0", {"acme/__init__.py": SOURCES[kind].format("1.0")})
    files = {"acme/__init__.py": SOURCES[kind].format("2.0"), "acme/new.py": ""}
    wheel = env.offer("acme", "2.0", files)
    found, message, after = env.ask(f"""
        import importlib
        sys.dont_write_bytecode = True
        import acme
        if {kind == "absent"}:
            assert not check("acme>=2")
        shutil.rmtree({str(old)!r})
        shutil.unpack_archive({str(wheel)!r}, {str(env.site)!r}, "zip")
        found = [facts(each)[0] for each in ("acme>=2", "acme.new>=2", "acme>=1")]
        message = failure(require, "acme>=2")[1]
        importlib.reload(acme)
        found, message, facts("acme>=2")
    """)
    assert (found, after) == (["wrong-version", "wrong-version", None], (None, "2.0"))
    assert message.endswith("must restart to use acme 2.0: it has already imported 1.0.\n")


@pytest.mark.parametrize("source", ["__version__ = '0.1'", "__version__ = '0.' + '1'"])
def test_a_version_attribute_that_its_author_forgot_is_no_reason_to_restart(env, source):
    env.add("acme", "2.0", {"acme.py": source})
    assert env.ask("import acme; facts('acme>=2')") == (None, "2.0")
