"""Install a package's oldest supported release in the user's cache, and print its folder, for PYTHONPATH."""

import inspect
import subprocess
import sys
import sysconfig

from user_cache import cached_folder

REQUIREMENTS = {
    "triton": ["triton==3.6.0"],
    "transformers": ["transformers==5.17.0", "huggingface-hub<2", "httpx<1", "httpcore<2"],
}
"""Each with those of its needs that the newest release does not share."""


def install(folder, requirements):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, *requirements]
    subprocess.run(pip, check=True, stdout=sys.stderr)


if __name__ == "__main__":
    name, requirements = sys.argv[1], REQUIREMENTS[sys.argv[1]]
    inputs = requirements, sysconfig.get_config_var("SOABI"), inspect.getsource(install)
    print(cached_folder(f"old-{name}", inputs, lambda folder: install(folder, requirements)))
