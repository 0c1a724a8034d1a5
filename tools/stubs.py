"""Bring what derives from the proto up to date, unless it breaks the contract: `make stubs`."""

from pathlib import Path

from tools.workspace import ROOT, run_quietly, side_environment

PROTO_ROOT = ROOT / "proto"
# The baseline is the accepted contract. `buf breaking` checks each change against it.
BASELINE = PROTO_ROOT / "baseline.binpb"

# Stubs refuse a runtime older than their generator, so the generator sets the oldest grpcio and
# protobuf that pyproject.toml can allow.
GENERATOR = "grpcio-tools==1.71.2"
LINTER = "buf-bin==1.75.0"


def proto_tools() -> Path:
    return side_environment("proto", GENERATOR, LINTER)


def generate_stubs(target: Path) -> None:
    outputs = [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
    protoc = (str(proto_tools() / "python"), "-m", "grpc_tools.protoc", "-I.")
    files = sorted(file.relative_to(PROTO_ROOT) for file in PROTO_ROOT.rglob("*.proto"))
    run_quietly(*protoc, *outputs, *files, cwd=PROTO_ROOT)


def write_baseline(target: Path) -> None:
    run_quietly(proto_tools() / "buf", "build", PROTO_ROOT, "--exclude-source-info", "-o", target)


if __name__ == "__main__":
    run_quietly(proto_tools() / "buf", "breaking", PROTO_ROOT, "--against", BASELINE)
    write_baseline(BASELINE)
    generate_stubs(ROOT / "client")
