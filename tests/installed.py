"""Install twinyoke into a new environment outside the checkout, and use it there: `installed.py wheel|git`.

From git, everything is installed afresh. The wheel gets links to the dependencies that it declares, and to no
others, from the environment that runs this. The script then runs itself again in the new environment.
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "src/twinyoke"
CONSTRAINTS = ROOT / "constraints.txt"


def run(*command, **options):
    print("+", *command, flush=True)
    return subprocess.run(command, check=True, timeout=1800, text=True, **options).stdout


def git(*arguments):
    return run("git", "-C", ROOT, *arguments, stdout=subprocess.PIPE).splitlines()


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TWINYOKE"))}


def pip_install(python, *arguments):
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--quiet", "--constraint", CONSTRAINTS, *arguments, env=clean_environment())


def dependencies_of(wheel):
    """The installed distributions that the wheel requires without extras, directly or not."""
    (root,) = importlib.metadata.distributions(path=[str(wheel)])
    found, pending = {}, [(root, "")]
    while pending:
        distribution, extra = pending.pop()
        for requirement in map(Requirement, distribution.requires or ()):
            if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
                continue
            for wanted in ("", *requirement.extras):
                if (key := (requirement.name, wanted)) not in found:
                    found[key] = importlib.metadata.distribution(requirement.name)
                    pending.append((found[key], wanted))
    return found.values()


def link(distributions, site_packages):
    targets = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for distribution in distributions
        for file in distribution.files
        if file.parts[0] not in ("..", "__pycache__")
    }
    for name, target in targets.items():
        (site_packages / name).symlink_to(target)


def install_wheel(python, folder):
    """Returns the files that the package must have, as does `install_from_git`."""
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, stdout=subprocess.DEVNULL)
    (wheel,) = (folder / "dist").glob("*-py3-none-any.whl")
    (site_packages,) = folder.glob("env/lib/python*/site-packages")
    link(dependencies_of(wheel), site_packages)
    pip_install(python, "--no-deps", wheel)  # pip must never write through the links.
    run(sys.executable, "-m", "pip", "--python", python, "check", env=clean_environment())
    return [path for path in git("ls-files", PACKAGE) if (ROOT / path).exists()]


def install_from_git(python):
    (commit,) = git("rev-parse", "HEAD")
    pip_install(python, f"git+{ROOT.as_uri()}@{commit}")
    return git("ls-tree", "-r", "--name-only", commit, PACKAGE)


def install_and_use(source, folder):
    venv.create(folder / "env", symlinks=True)
    python, work = folder / "env/bin/python", folder / "work"
    files = install_wheel(python, folder) if source == "wheel" else install_from_git(python)

    work.mkdir()
    for name in ("installed.py", "tiny.py"):
        shutil.copy(ROOT / "tests" / name, work)
    (work / "files.json").write_text(json.dumps([str(Path(path).relative_to(PACKAGE)) for path in files]))
    # With no compiler on PATH, and no model hub.
    environment = clean_environment() | {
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
    import pkgutil

    import twinyoke
    from twinyoke.doctor.packages import package_of

    package = Path(twinyoke.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    missing = [name for name in json.loads(Path("files.json").read_text()) if not (package / name).is_file()]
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
    assert twinyoke("convert stock --out fast --context 256 --max-kl 1")["formats"]
    assert twinyoke("generate fast --prompt The --max-new-tokens 8")["text"]

    findings = twinyoke("doctor")
    assert all(operator["status"] == "ok" for operator in findings["operators"]), findings["operators"]
    missing = {extra["name"] for extra in findings["optional"] if extra["status"] == "missing"}
    assert {"dask", "numba", "clang"} <= missing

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
