"""Build the CPU image with Docker, or with buildah where no Docker engine runs."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tools.programs import require
from tools.workspace import ROOT, run_quietly, say, works

IMAGE = "localhost/tokenwire:test"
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
    options: tuple[str, ...] = ()
    if builder() == "buildah":
        _make_base()
        # buildah's default format has no place for a health check.
        options = ("--layers", "--format=docker", f"--build-arg=BASE_IMAGE={_BASE}")
    say(f"Building the image with {builder()} (about 10 minutes on 2 cores, once)")
    run_quietly(builder(), "build", *options, "--tag", IMAGE, ROOT)
    say(f"{IMAGE} takes {_size()}")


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
