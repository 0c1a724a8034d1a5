# The default image holds transformers for a CPU and llama.cpp, and any other ENGINE gives an image
# of that engine alone. docs/deployment.md lists the arguments of each variant.
# Both bases must be the same release of Debian or Ubuntu, with Python 3.11 or newer.
ARG ENGINE=auto
ARG BASE_IMAGE=debian:bookworm-slim
ARG BUILD_IMAGE=${BASE_IMAGE}

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && python3 -m venv /opt/tokenwire
ENV PATH=/opt/tokenwire/bin:${PATH} PIP_NO_CACHE_DIR=1
WORKDIR /source

# The engine comes before the source, so that a change to the source does not compile it again.
ARG ENGINE
# For llama.cpp, and for ExLlamaV2.
ARG CMAKE_ARGS
ARG TORCH_CUDA_ARCH_LIST="8.0;8.6;8.9;9.0+PTX"
# A folder in this stage with wheels of llama-cpp-python or torch, to install as they are.
ARG WHEELS
COPY constraints.txt ./
COPY tools/install_engine.sh tools/
COPY tools/pins tools/pins
RUN sh tools/install_engine.sh "${ENGINE}"

COPY . .
RUN pip install --constraint pins.txt ".[$(cat extras.txt)]" && pip uninstall --yes pip

FROM ${BASE_IMAGE}
ARG ENGINE
# On CUDA, engines on torch compile Triton kernels as they run, which takes a C compiler. NVIDIA's
# images set CUDA_VERSION; on any other base, transformers is for a CPU and needs no compiler.
RUN case "${ENGINE}:${CUDA_VERSION:-}" in \
        auto:* | llama-cpp:* | transformers:) compiler= ;; \
        *) compiler="g++ python3-dev" ;; \
    esac \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates libgomp1 python3 ${compiler} \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt \
    && useradd --uid 10001 --user-group --home-dir /cache --no-log-init tokenwire \
    && install --directory --owner tokenwire --group tokenwire /cache /run/tokenwire
# torch needs a temporary folder. Python tries this one last, if /tmp is read-only.
RUN ln --symbolic /cache /usr/tmp
COPY --from=build /opt/tokenwire /opt/tokenwire

# Caches go under the home folder or /tmp, so the root file system can be read-only.
# On this address the server starts only with a way to tell who calls, such as --token-file.
ENV HOME=/cache \
    PATH=/opt/tokenwire/bin:${PATH} \
    TOKENWIRE_BACKEND=${ENGINE} \
    TOKENWIRE_LISTEN=0.0.0.0:50051
VOLUME /cache
USER 10001:10001
# 8000 is for --http-listen. It is not the default, since a sidecar's application may own that port.
EXPOSE 50051 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["tokenwire", "health"]
# With no shell in between, the server itself gets SIGTERM and drains.
ENTRYPOINT ["tokenwire"]
CMD ["serve"]
