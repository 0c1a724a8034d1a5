"""Generate the committed Python stubs from the proto: `make stubs`."""

from pathlib import Path

from tools.workspace import ROOT, run_quietly, side_environment

PROTO_ROOT = ROOT / "proto"

# Stubs refuse a runtime older than their generator, so the generator sets the oldest grpcio and
# protobuf that pyproject.toml can allow.
GENERATOR = "grpcio-tools==1.71.2"
LINTER = "buf-bin==1.75.0"


def proto_tools() -> Path:
    return side_environment("proto", GENERATOR, LINTER)


def generate_stubs(target: Path) -> None:
    outputs = [f"--{kind}_out={target}" for kind in ("python", "pyi", "grpc_python")]
    protoc = (str(proto_tools() / "python"), "-m", "grpc_tools.protoc", "-I.")
    run_quietly(*protoc, *outputs, "tokenwire/v1/generation.proto", cwd=PROTO_ROOT)


if __name__ == "__main__":
    generate_stubs(ROOT / "client")
