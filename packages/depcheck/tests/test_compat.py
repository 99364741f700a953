"""`depcheck.compat` keeps PaddleNLP's contract."""

import importlib
import os

import pytest

from depcheck import compat
from testkit.wheels import build_wheel, write_files

NAMES = [
    "datasets",
    "g2p_en",
    "sentencepiece",
    "tiktoken",
    "psutil",
    "torch",
    "fast_tokenizer",
    "tokenizers",
    "paddlenlp_ops",
    "transformers",
    "paddle",
    "protobuf",
]
OPS = [
    "update_inputs_v2",
    "save_output",
    "set_preids_token_penalty_multi_scores",
    "rebuild_padding_v2",
    "append_attention",
    "save_output_dygraph",
    "per_token_group_quant",
    "per_tensor_quant_fp8",
]


def test_availability_by_import_name(env):
    env.add("PyYAML", "6.0", {"yaml/__init__.py": "raise SystemExit", "space/part.py": ""})
    write_files(env.site, {"bare.py": ""})
    assert env.ask("""
        from depcheck.compat import _is_package_available as has_metadata, is_package_available
        names = "yaml", "bare", "json", "PyYAML", "sys", "space", "no.such", "a-b"
        assert [has_metadata(name) for name in names[:3]] == [True, False, False]
        [n for n in names if is_package_available(n)], [has_metadata(n, True) for n in names[:2]]
    """) == (["yaml", "bare", "json"], [(True, "6.0"), (False, "N/A")])


def test_each_named_check_sees_its_own_package_arrive(env, tmp_path):
    for name in NAMES:
        path = "google/protobuf" if name == "protobuf" else name
        build_wheel(tmp_path / name, name, files={f"{path}/__init__.py": "raise SystemExit"})
    assert env.ask(f"""
        import glob
        from depcheck import compat
        seen = []
        for new in {NAMES}:
            seen.append([name for name in {NAMES} if getattr(compat, f"is_{{name}}_available")()])
            (wheel,) = glob.glob(os.path.join({str(tmp_path)!r}, new, "*.whl"))
            shutil.unpack_archive(wheel, {str(env.site)!r}, "zip")
        seen, compat.is_protobuf_available()
    """) == ([NAMES[:count] for count in range(len(NAMES))], True)


def test_paddle_cuda_asks_paddle(env):
    question = "from depcheck import compat; compat.is_paddle_cuda_available()"
    assert env.ask(question) is False
    for count, expected in ("0", False), ("1 + 1", True):
        cuda = f"device_count = lambda: {count}"
        env.add("paddlepaddle", files={"paddle/__init__.py": "", "paddle/device/cuda.py": cuda})
        assert env.ask(question) is expected


@pytest.mark.parametrize("cache_dir", [None, "cache"])
@pytest.mark.slow
def test_the_next_import_gets_the_new_state(env, tmp_path, cache_dir):
    for version in "1.0", "2.0":
        files = {"ray/__init__.py": "", "ray/sub.py": f"VERSION = {version!r}"}
        build_wheel(tmp_path / "mirror/ray-dist", "ray-dist", version, files)
    (tmp_path / "mirror/ray-dist/index.html").write_text(
        "".join(f'<a href="{n}">{n}</a>' for n in os.listdir(tmp_path / "mirror/ray-dist"))
    )
    env.variables["PYPI_MIRROR"] = (tmp_path / "mirror").as_uri()
    env.add("ray-extras")
    assert env.ask(f"""
        from depcheck.compat import *
        import array, ray_extras
        warnings.simplefilter("error", RuntimeWarning)
        seen = []
        for version in "1.0", "2.0":
            install_package("ray-dist", version, "ray", {cache_dir!r})
            seen.append(import_module("ray.sub.VERSION"))
        place = os.path.basename(os.path.dirname(sys.modules["ray"].__path__[0]))
        uninstall_package("ray-dist", module_name="ray")
        uninstall_package("not-there", "ray_extras")
        seen, place, import_module("ray.sub"), sorted(n for n in sys.modules if "ray" in n)
    """) == (["1.0", "2.0"], cache_dir or "site-packages", None, ["array", "ray_extras"])


def test_import_module(modules):
    modules({"needy.py": "import no_such_dependency", "faulty.py": "1 / 0"})
    assert compat.import_module("os.path.join") is os.path.join
    assert [compat.import_module(name) for name in ("os.no", "no.such", "needy.x")] == [None] * 3
    with pytest.raises(ZeroDivisionError):
        compat.import_module("faulty.x")
    with pytest.raises(ValueError, match="has no dot"):
        compat.import_module("os")


@pytest.mark.parametrize("mode", [None, "1", "TRUE", "t", "Yes", "y", "0", "on", ""])
def test_ops_point_at_their_twins_while_the_mode_is_on(modules, monkeypatch, mode):
    names = [*OPS, "unlisted"]
    defined = [*names, *(f"f_{name}" for name in names[1:])]
    modules({"paddlenlp_ops.py": "\n".join(f"{name} = {name!r}" for name in defined)})

    class Model:
        @compat.auto_dynamic_graph_pybind
        def read(self):
            return [getattr(importlib.import_module("paddlenlp_ops"), name) for name in names]

    monkeypatch.delenv("DYNAMIC_INFERENCE_MODE", raising=False)
    if mode is not None:
        monkeypatch.setenv("DYNAMIC_INFERENCE_MODE", mode)
    prefix = "" if mode in ("0", "on", "") else "f_"
    assert Model().read() == [OPS[0], *(prefix + name for name in OPS[1:]), "unlisted"]
    ops = importlib.import_module("paddlenlp_ops")
    with compat.dynamic_graph_pybind_context():
        assert ops.save_output == f"{prefix}save_output"
    assert [getattr(ops, name) for name in names] == names
    assert compat.pybind_ops_list == OPS
