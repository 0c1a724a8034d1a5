"""Build the example clients, each from a copy of its folder and of the proto."""

import os
import shutil
import subprocess
from pathlib import Path

from tools.programs import go_toolchain, require
from tools.stubs import PROTO_ROOT, proto_tools
from tools.workspace import CACHE, ROOT, run_quietly, say

_WORK = CACHE / "polyglot"
_TOOLCHAINS = {
    "npm": "npm",
    "cmake": "cmake",
    "pkg-config": "pkg-config",
    "protoc": "protobuf-compiler libprotobuf-dev",
    "grpc_cpp_plugin": "protobuf-compiler-grpc libgrpc++-dev",
    "grpc_java_plugin": "protobuf-compiler-grpc-java-plugin",
    "mmdebstrap": "mmdebstrap",
}
COMMANDS: dict[str, list[str | Path]] = {
    "typescript": ["node", _WORK / "examples/typescript/build/chat.js"],
    "go": [_WORK / "examples/go/build/chat"],
    "cpp": [_WORK / "examples/cpp/build/chat"],
}
GENERATED = _WORK / "proto/gen"


def main() -> None:
    require(_TOOLCHAINS)
    go = go_toolchain()
    shutil.rmtree(_WORK, ignore_errors=True)
    built = shutil.ignore_patterns("build", "gen", "node_modules")
    for folder in (PROTO_ROOT, ROOT / "examples"):
        shutil.copytree(folder, _WORK / folder.name, ignore=built)
    # Go's folder comes last, since it also holds a `protoc` for another release of Debian.
    os.environ["PATH"] += f"{os.pathsep}{go / 'bin'}"

    say("Generating stubs and building the clients (about a minute)")
    run_quietly(proto_tools() / "buf", "generate", cwd=_WORK / "proto")
    _build_typescript(_WORK / "examples/typescript")
    _build_go(_WORK / "examples/go", go)
    _build_cpp(_WORK / "examples/cpp")


def _build_typescript(folder: Path) -> None:
    run_quietly("npm", "ci", cwd=folder)
    run_quietly("npm", "run", "build", cwd=folder)


def _build_go(folder: Path, toolchain: Path) -> None:
    """Build the example in a GOPATH under its own name, as Debian's libraries are not modules."""
    run_quietly(proto_tools() / "buf", "generate", cwd=folder)
    source = _WORK / "gopath/src/chat"
    shutil.copytree(folder, source)
    os.environ.update(
        CGO_ENABLED="0",
        GO111MODULE="off",
        GOCACHE=str(CACHE / "go-build"),
        GOPATH=f"{source.parents[1]}{os.pathsep}{toolchain / 'share/gocode'}",
    )
    os.environ.pop("GOROOT", None)
    run_quietly(toolchain / "bin/go", "build", "-o", folder / "build/chat", "chat")
    if subprocess.check_output([toolchain / "bin/gofmt", "-l", folder / "main.go"]):
        raise SystemExit("error: examples/go/main.go is not formatted; run gofmt")


def _build_cpp(folder: Path) -> None:
    run_quietly("cmake", "-B", "build", cwd=folder)
    run_quietly("cmake", "--build", "build", "--parallel", str(os.cpu_count()), cwd=folder)


if __name__ == "__main__":
    main()
