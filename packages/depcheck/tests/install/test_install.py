"""`install` and `uninstall`, with the real pip and uv, in other interpreters than this one."""

import base64
import http.server
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from testkit.wheels import build_wheel, write_files


def tree(folder):
    ignored = {"__pycache__", ".depcheck.lock"}
    files = (path for path in folder.rglob("*") if ignored.isdisjoint(path.parts))
    return {
        path.relative_to(folder).as_posix(): path.is_dir() or path.read_bytes() for path in files
    }


@pytest.mark.slow
def test_a_new_package_imports_at_once_and_an_upgrade_asks_for_a_restart(either_env):
    hook = {"tool.py": "import hooked", "tool.pth": "tool-lib", "tool-lib/hooked.py": ""}
    either_env.offer("tool", "1.0", hook, requires=["part==1.0"])
    either_env.offer("part", "1.0")
    either_env.offer("part", "2.0")
    write_files(either_env.work, {"pip.py": "raise SystemExit('not the real pip')"})
    first, second, (warning,) = either_env.ask("""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            assert not check("tool")
            first = install("tool").version
            import tool, part
            second = install("part>=2").version, part.VERSION, is_available("part>=2")
        first, second, [str(each.message) for each in caught if each.category is RuntimeWarning]
    """)
    assert (first, second) == ("1.0", ("2.0", "1.0", False))
    assert "of part was already imported" in warning
    assert "Restart" in warning


def test_a_failed_install_gives_the_reason_and_leaves_the_old_version(either_env):
    env = either_env
    env.add("tool", "1.0")
    env.offer("tool", "2.0", requires=["not-on-the-index"])
    # Installers find this fault only after they have removed the old version.
    env.offer("tool", "3.0", {"tool/__init__.py": "", "tool-3.0.data/nowhere/file": ""})
    before = tree(env.site)
    unmet, halfway = env.ask("failure(install, 'tool==2.0'), failure(install, 'tool==3.0')")
    assert (unmet[0], halfway[0]) == ("RuntimeError", "RuntimeError")
    assert "not-on-the-index" in unmet[1]
    assert "nowhere" in halfway[1]
    assert tree(env.site) == before


def test_uninstall_touches_only_that_distribution(either_env):
    env = either_env
    env.add("ray-extras")
    env.add("array", files={"array_ray/__init__.py": ""})
    before = tree(env.site)
    env.add("ray")
    assert env.ask("""
        import array, ray, ray_extras
        uninstall("Ray"), uninstall("ray"), facts("ray"), {"array", "ray_extras"} <= {*sys.modules}
    """) == (True, False, ("missing", None), True)
    assert tree(env.site) == before


@pytest.mark.slow
def test_a_target_is_upgraded_and_emptied_without_harm_to_its_neighbours(either_env):
    env, script = either_env, {"entry_points.txt": "[console_scripts]\nrun-a = space.a:main\n"}
    env.offer("space-a", "1.0", {"space/a/__init__.py": "", "space/a/old.py": ""}, info=script)
    env.offer("space-a", "2.0", {"space/a/__init__.py": "x = 2"}, info=script)
    env.offer("space-b", "1.0", {"space/b.py": ""})
    target = write_files(env.work / "-libs", {"notes.txt": "mine", "space/mine.txt": "mine"})
    site = tree(env.site)
    env.ask("install('space-b', target='-libs').version")
    before = tree(target)
    assert env.ask("""
        install("space-a==1.0", target="-libs")
        status = install("space-a==2.0", target="-libs")
        assert failure(install, "space-a==3.0", target="-libs")
        import space.a, space.b
        status.version, space.a.x, is_available("space.a.old"), uninstall("space-a")
    """) == ("2.0", 2, False, False)
    assert [path.name for path in target.glob("space_a*")] == ["space_a-2.0.dist-info"]
    assert env.ask("[uninstall('space-a', target='-libs') for _ in 'ab']") == [True, False]
    assert (tree(target), tree(env.site)) == (before, site)
    assert not (target / "space/a").exists()


def test_a_target_that_cannot_take_the_files_keeps_the_old_version(env):
    env.offer("tool", "2.0", {"tool/__init__.py": "", "tool/new.py": "", "taken/file.py": ""})
    env.add("tool", "1.0")
    (env.site / "taken").write_text("a file where a folder is needed")
    before = tree(env.site)
    assert "taken" in env.ask(f"failure(install, 'tool==2.0', target={str(env.site)!r})")[1]
    assert tree(env.site) == before


def test_a_record_cannot_reach_outside_the_target_or_take_a_shared_file(env, tmp_path):
    env.add("other", files={"shared.py": ""})
    info = env.add("tool", files={"tool.py": "", "shared.py": ""})
    kept = [env.site.parent / "outside.txt", tmp_path / "absolute.txt", env.site / "outside.txt"]
    kept.append(env.site / "a")
    (env.site / "a,b").touch()
    for path in kept:
        path.write_text("mine")
    with (info / "RECORD").open("a") as record:
        record.write(f'../outside.txt,,\n{kept[1]},,\n.,,\n"a,b",,\n')
    assert env.ask(f"uninstall('tool', target={str(env.site)!r})")
    assert [path.exists() for path in (*kept, env.site / "shared.py")] == [True] * 5
    assert not {"tool.py", "a,b"} & set(os.listdir(env.site))


class PrivateIndex(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:hunter@2').decode()}":
            super().do_GET()
        else:
            self.send_error(401)

    def log_message(self, *args):
        pass


@pytest.fixture
def index(tmp_path):
    """The address of an index on loopback that wants a password."""
    build_wheel(tmp_path / "index/private", "private")
    handler = partial(PrivateIndex, directory=tmp_path / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_an_index_gets_its_credentials_and_messages_do_not(either_env, index):
    version, errors, log = either_env.ask(f"""
        import io, logging
        logging.basicConfig(stream=(log := io.StringIO()), level="DEBUG")
        url = "http://me:hunter%402@{index}"
        version = install("private", index_url=url).version
        direct = f"absent @ {{url}}/absent-1-py3-none-any.whl?token=hunter3"
        errors = failure(install, "absent", index_url=url), failure(install, direct)
        version, errors, log.getvalue()
    """)
    assert (version, [kind for kind, _ in errors]) == ("1.0", ["RuntimeError"] * 2)
    assert index in errors[1][1]
    assert "private" in log
    assert "hunter" not in f"{errors}{log}"


def test_a_token_in_the_path_of_an_index_is_masked(either_env, index):
    # The second port is closed. pip then shows the path without its host.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = index, f"127.0.0.1:{closed.getsockname()[1]}"
        either_env.variables |= {"PIP_RETRIES": "1", "UV_HTTP_RETRIES": "0"}
        errors, log = either_env.ask(f"""
            import io, logging
            logging.basicConfig(stream=(log := io.StringIO()), level="DEBUG")
            urls = [f"http://{{host}}/hunter4/org/simple" for host in {hosts}]
            [failure(install, "absent", index_url=url)[1] for url in urls], log.getvalue()
        """)
    assert f"{hosts[1]}/****" in errors[1]
    assert "hunter" not in f"{errors}{log}"


@pytest.mark.slow
@pytest.mark.parametrize("target", [None, "libs"])
def test_of_two_processes_that_install_at_once_one_waits(env_without_pip, target):
    # This stand-in for pip fails if another is running.
    main = "import os, time; os.mkdir('busy'); time.sleep(0.5); os.rmdir('busy')"
    write_files(env_without_pip.site, {"pip/__init__.py": "", "pip/__main__.py": main})
    code = f"""
        import filelock, time
        open(str(os.getpid()) + ".ready", "w").close()
        while sum(name.endswith(".ready") for name in os.listdir()) < 2:
            time.sleep(0.01)
        install("tool", target={target!r}).reason
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(env_without_pip.ask, [code, code])) == ["missing"] * 2


def test_an_externally_managed_python_is_left_alone(env):
    env.add("old")
    env.offer("tool")
    write_files(env.work, {"EXTERNALLY-MANAGED": "[externally-managed]\nError=Try apt install."})
    env.variables["PIP_BREAK_SYSTEM_PACKAGES"] = "1"
    before = tree(env.site)
    *errors, version = env.ask("""
        import sysconfig
        real, _ = sysconfig.get_path, sysconfig.get_config_vars()
        sysconfig.get_path = lambda name: os.getcwd() if name == "stdlib" else real(name)
        sys.base_prefix = sys.prefix
        failure(install, "tool"), failure(uninstall, "old"), install("tool", target="libs").version
    """)
    for _, text in errors:
        assert "externally managed (PEP 668)" in text
        assert "Try apt install." in text
    assert (version, tree(env.site)) == ("1.0", before)


def test_without_an_installer_the_error_says_so(env_without_pip):
    env_without_pip.variables["PATH"] = ""
    assert "has no pip, and uv is not" in env_without_pip.ask("failure(install, 'tool')")[1]


def test_options_and_paths_are_refused_and_a_false_marker_installs_nothing(env_without_pip):
    env_without_pip.variables["PATH"] = ""  # So an attempt would be a RuntimeError.
    texts = ["-r file", " --pre", "-e.", "a --pre", "./a", os.sep, "a-1-py3-none-any.whl", ""]
    assert env_without_pip.ask(f"""
        kinds = {{failure(call, text)[0] for call in (install, uninstall) for text in {texts[:6]}}}
        kinds |= {{failure(install, text)[0] for text in {texts[6:]}}}
        kinds, failure(uninstall, "a>=1")[0], bool(install("a; python_version < '3'"))
    """) == ({"ValueError"}, "ValueError", True)


def test_a_well_known_import_name_installs_its_distribution(uv_env):
    uv_env.offer("sklearn", files={"stranger.py": ""})
    uv_env.offer("scikit-learn", "1.4", {"sklearn/__init__.py": ""})
    assert uv_env.ask("install('sklearn>=1').version, is_available('stranger')") == ("1.4", False)
