"""Install twinyoke into a new environment outside the checkout, and use it there: `installed.py wheel|git`.

Until it starts itself again in that environment, it needs only the standard library and `build`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "src/twinyoke"


def run(*command, **options):
    print("+", *command, flush=True)
    return subprocess.run(command, check=True, timeout=1800, text=True, **options).stdout


def git(*arguments):
    return run("git", "-C", ROOT, *arguments, stdout=subprocess.PIPE).splitlines()


def install_and_use(source, folder):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, stdout=subprocess.DEVNULL)
        (requirement,) = (folder / "dist").glob("*-py3-none-any.whl")
        files = [own for own in git("ls-files", PACKAGE) if (ROOT / own).exists()]
    else:
        (commit,) = git("rev-parse", "HEAD")
        requirement, files = (
            f"git+{ROOT.as_uri()}@{commit}",
            git("ls-tree", "-r", "--name-only", commit, PACKAGE),
        )
    venv.create(folder / "env", with_pip=True, symlinks=True)
    python, work = folder / "env/bin/python", folder / "work"
    environment = {
        name: own for name, own in os.environ.items() if not name.startswith(("PYTHON", "TWINYOKE"))
    }
    options = ["--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    run(python, "-m", "pip", "install", *options, requirement, env=environment, cwd=folder)

    work.mkdir()
    for name in ("installed.py", "tiny.py"):
        shutil.copy(ROOT / "tests" / name, work)
    (work / "files.json").write_text(json.dumps([str(Path(own).relative_to(PACKAGE)) for own in files]))
    # With no compiler on PATH, and no model hub.
    environment |= {
        "PATH": str(python.parent),
        "TWINYOKE_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    run(python, "installed.py", "use", env=environment, cwd=work)


def twinyoke(line):
    return json.loads(run("twinyoke", *line.split(), "--json", stdout=subprocess.PIPE))


def refused(line):
    done = subprocess.run(["twinyoke", *line.split()], capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def check_files_and_imports():
    import importlib
    import pkgutil

    import twinyoke
    from twinyoke.doctor.packages import package_of

    package = Path(twinyoke.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    missing = [own for own in json.loads(Path("files.json").read_text()) if not (package / own).is_file()]
    assert not missing, f"not installed: {missing}"
    for module in pkgutil.walk_packages([str(package)], "twinyoke."):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            if not package_of((error.__context__ or error).name):
                raise


def use():
    import numpy as np
    from tiny import tiny_model, tiny_tokenizer

    check_files_and_imports()
    tiny_model().save_pretrained("stock")
    tiny_tokenizer().save_pretrained("stock")
    assert twinyoke("convert stock --out fast --context 256 --max-kl 1")["work_share"] < 1
    assert twinyoke("generate fast --prompt The --max-new-tokens 8")["text"]

    findings = twinyoke("doctor")
    assert all(own["status"] == "ok" for own in findings["operators"]), findings["operators"]
    assert {"dask", "numba", "clang"} <= {
        own["name"] for own in findings["optional"] if own["status"] == "missing"
    }

    np.save("a.npy", np.eye(9) + 1)
    assert twinyoke("svd a.npy --plot values.png")["rank"] == 9
    assert twinyoke("plan attention --machine gaudi1")["figures"] == "predicted"
    Path("f.ll").write_text("define void @f(ptr %x) {\n  store float 1.0, ptr %x\n  ret void\n}\n")
    assert twinyoke("analyze f.ll")["figures"] == "predicted"
    for name, content in (("f.c", "void f(void) {}"), ("f.py", ""), ("f.gguf", "GGUF")):
        Path(name).write_text(content)
        assert "pip install" in refused(f"ggml report {name}" if content == "GGUF" else f"analyze {name}")
    print("The installed package works.")


if __name__ == "__main__":
    if sys.argv[1:] == ["use"]:
        use()
    elif sys.argv[1:] in (["wheel"], ["git"]):
        with tempfile.TemporaryDirectory(prefix="twinyoke-") as temporary:
            install_and_use(sys.argv[1], Path(temporary))
    else:
        sys.exit(__doc__)
