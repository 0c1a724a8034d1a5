"""Build the default image with Docker, or with buildah where no Docker engine runs."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tools.programs import require
from tools.workspace import ROOT, pinned, run_quietly, say, works

IMAGE = "localhost/tokenwire:test"
# An image with this label holds a llama.cpp that was compiled for the machine that built it.
NATIVE_LABEL = "tokenwire.native"
_BASE = "localhost/tokenwire-base:bookworm"
_LOCAL_AUTHORITIES = "/usr/local/share/ca-certificates"


@cache
def builder() -> str:
    if works("docker", "info"):
        return "docker"
    if not shutil.which("buildah"):
        sys.exit("error: this needs a Docker engine, or else: apt install buildah mmdebstrap")
    # With chroot, buildah needs no container runtime, and so also works inside a container.
    os.environ.setdefault("BUILDAH_ISOLATION", "chroot")
    return "buildah"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--native",
        action="store_true",
        help="with buildah, take the llama.cpp in pip's cache, which may run on this machine alone",
    )
    native = parser.parse_args().native and builder() == "buildah"
    say(f"Building the image with {builder()} (about {2 if native else 12} minutes on 2 cores)")
    if builder() == "buildah":
        _build_with_buildah(native)
    else:
        run_quietly("docker", "build", "--tag", IMAGE, ROOT)
    say(f"{IMAGE} takes {_size()}")


def _build_with_buildah(native: bool) -> None:
    _make_base()
    # buildah's default format has no place for a health check.
    options = ["--format=docker", f"--build-arg=BASE_IMAGE={_BASE}"]
    with tempfile.TemporaryDirectory() as wheels:
        fetch = (sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", wheels)
        # This machine's pip may know of a CPU build. If it does not, the build looks for one.
        works(*fetch, f"torch=={pinned('torch')}+cpu")
        options += [f"--volume={wheels}:/wheels:ro", "--build-arg=WHEELS=/wheels"]
        if native:
            run_quietly(*fetch, f"llama-cpp-python=={pinned('llama-cpp-python')}")
            options.append(f"--label={NATIVE_LABEL}=true")
            # Otherwise each build would leave the one before it on the disk.
            works("buildah", "rmi", IMAGE)
        else:
            # A layer's key ignores what is mounted, so a native build must keep no layers.
            options.append("--layers")
        run_quietly("buildah", "build", *options, "--tag", IMAGE, ROOT)


def _make_base() -> None:
    """Build a base like Debian's slim image from its packages, so that no registry is needed."""
    if works("buildah", "inspect", "--type=image", _BASE):
        return
    require({"mmdebstrap": "mmdebstrap"})
    say("Making a base image (about a minute, once)")
    options = ["--variant=minbase", "--include=ca-certificates"]
    options += [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")]
    if Path(_LOCAL_AUTHORITIES).is_dir():
        # The build reaches package indexes through whatever proxy the host trusts.
        options += [
            f"--customize-hook=sync-in {_LOCAL_AUTHORITIES} {_LOCAL_AUTHORITIES}",
            '--customize-hook=chroot "$1" update-ca-certificates',
        ]
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "base.tar")
        run_quietly("mmdebstrap", *options, "bookworm", archive)
        container = subprocess.check_output(["buildah", "from", "scratch"], text=True).strip()
        run_quietly("buildah", "add", container, archive)
        run_quietly("buildah", "commit", "--rm", container, _BASE)


def _size() -> str:
    if builder() == "docker":
        command = ["docker", "images", "--format={{.Size}}", IMAGE]
        return subprocess.check_output(command, text=True).strip()
    [image] = json.loads(subprocess.check_output(["buildah", "images", "--json", IMAGE]))
    return str(image["size"])


if __name__ == "__main__":
    main()
