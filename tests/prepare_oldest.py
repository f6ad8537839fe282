"""Install the oldest Triton supported in the user's cache folder, and print its folder, for PYTHONPATH."""

import inspect
import subprocess
import sys
import sysconfig

from user_cache import cached_folder

REQUIREMENT = "triton==3.6.0"


def install(folder):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, REQUIREMENT]
    subprocess.run(pip, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    inputs = REQUIREMENT, sysconfig.get_config_var("SOABI"), inspect.getsource(install)
    print(cached_folder("old-triton", inputs, install))
