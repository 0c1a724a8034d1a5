# Python stubs for your own project: `buf generate`, with `protoc` and `grpc_python_plugin` on the
# PATH. The stubs that Tokenwire ships come from `make stubs`, which pins the generator.
version: v2
plugins:
  - protoc_builtin: python
    out: gen/python
  - protoc_builtin: pyi
    out: gen/python
  - local: grpc_python_plugin
    out: gen/python
