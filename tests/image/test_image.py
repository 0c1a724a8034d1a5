"""The default image, as `tools.image` has built it."""

import json
import platform
import re
import secrets
import shlex
import shutil
import subprocess

import pytest

from tests.image.containers import TOKEN, Container, image_config
from tests.support.pictures import asking, circle, saved
from tests.support.servers import (
    START_TIMEOUT,
    TIMEOUT,
    Endpoint,
    eventually,
    refused,
    run_command,
    tokens_of,
)
from tests.support.snippets import commands
from tokenwire import Client
from tools.artifacts import VISION_MODEL, gguf_mmproj, gguf_model
from tools.image import NATIVE_LABEL, builder
from tools.ports import free_port
from tools.workspace import ROOT

STORY = "Once upon a time"
SMOL = {"TOKENWIRE_MODEL": "/models/smol.gguf"}
COMPILING = "compiling the model"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Give a folder of models that the image's own user can read."""
    folder = tmp_path_factory.mktemp("models")
    files = {
        "smol": gguf_model("q8_0"),
        "vision": gguf_model("q8_0", VISION_MODEL),
        "mmproj": gguf_mmproj("q8_0"),
    }
    for name, path in files.items():
        shutil.copy(path, folder / f"{name}.gguf").chmod(0o644)
    (folder / "tokens").write_text(TOKEN)
    (folder / "tokens").chmod(0o644)
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    folder.chmod(0o777)
    return folder


@pytest.fixture(scope="module")
def first_start(models, cache):
    """Fill the empty cache, and give that server's log, model and answer."""
    with Container(models, cache, **SMOL) as container:
        container.wait_until_ready()
        return container.log, container.client.get_model(), story_from(container)


@pytest.fixture
def container(models, cache, first_start):
    with Container(models, cache, **SMOL, TOKENWIRE_DRAIN_SECONDS=TIMEOUT) as container:
        container.wait_until_ready()
        yield container


def story_from(container):
    return tokens_of(container.client.generate(STORY, temperature=0, max_tokens=32))


def test_it_serves_a_quantized_file_on_our_kernels(first_start, reference):
    log, model, story = first_start
    assert COMPILING in log
    assert (model.backend, model.execution_path) == ("transformers", "compiled")
    assert len(story) == 32
    reference.assert_nearly_greedy(reference.ids(STORY), story)


def test_a_second_start_takes_the_program_from_its_cache(container, first_start):
    _, _, story = first_start
    assert container.client.get_model().backend == "transformers"
    assert story_from(container) == story
    assert COMPILING not in container.log
    assert set(re.findall("libtorch|libllvmlite", container.mapped_files())) == {"libllvmlite"}


def test_an_option_of_llama_cpp_gives_the_file_to_llama_cpp(models, cache, reference):
    with Container(models, cache, **SMOL, TOKENWIRE_ENGINE_ARG="n_ubatch=64") as container:
        container.wait_until_ready()
        assert container.client.get_model().backend == "llama-cpp"
        assert "llama.cpp serves this file, since it is given --engine-arg" in container.log
        reference.assert_nearly_greedy(reference.ids(STORY), story_from(container))


def test_llama_cpp_serves_when_there_is_nowhere_to_write(models, reference):
    with Container(models, None, **SMOL) as container:
        container.wait_until_ready()
        assert container.client.get_model().backend == "llama-cpp"
        assert "the compile cache cannot be used" in container.log
        reference.assert_nearly_greedy(reference.ids(STORY), story_from(container))


def test_it_streams_and_drains_on_sigterm(container, reference):
    stream = container.client.generate(STORY, temperature=0, max_tokens=64)
    head = next(stream)
    container.terminate()
    story = tokens_of([head, *stream])
    assert len(story) == 64
    reference.assert_nearly_greedy(reference.ids(STORY), story)
    assert container.process.wait(TIMEOUT) == 0


def test_it_serves_no_one_without_a_token(container):
    with Client(container.target) as stranger, refused("UNAUTHENTICATED", "BAD_TOKEN"):
        stranger.get_model()
    [listen] = (each for each in image_config()["Env"] if each.startswith("TOKENWIRE_LISTEN="))
    bare = container.execute("env", "-u", "TOKENWIRE_TOKEN_FILE", listen, "tokenwire", "serve")
    assert bare.returncode == 1
    assert "0.0.0.0:50051 would serve anyone" in bare.stderr


def test_it_serves_http_only_when_told_to(models, cache):
    config = image_config()
    assert set(config["ExposedPorts"]) == {"50051/tcp", "8000/tcp"}
    assert "HTTP_LISTEN" not in str(config["Env"])
    body = json.dumps({"prompt": STORY, "temperature": 0, "max_tokens": 16})
    with Container(models, cache, http=True, **SMOL) as container:
        container.wait_until_ready()
        url = f"http://127.0.0.1:{container.http_port}/v1/completions"
        request = ("--noproxy", "*", url, "-H", "Content-Type: application/json", "-d", body)
        request += ("-H", f"Authorization: Bearer {TOKEN}")
        reply = json.loads(run_command(*request, command=["curl"]).stdout)
        expected = container.client.complete(STORY, temperature=0, max_tokens=16)
    assert reply["choices"][0]["text"] == expected.text


def test_it_answers_about_a_picture(models, cache):
    files = {"TOKENWIRE_MODEL": "/models/vision.gguf", "TOKENWIRE_MMPROJ": "/models/mmproj.gguf"}
    chat = asking(saved(circle("green")), "What color is the circle?")
    with Container(models, cache, **files) as container:
        container.wait_until_ready()
        answer = container.client.complete(messages=chat, temperature=0, max_tokens=6)
    assert "green" in answer.text.lower()


def test_its_health_check_follows_the_server(container):
    kind, *check = image_config()["Healthcheck"]["Test"]
    assert (kind, container.execute(*check).returncode) == ("CMD", 0)
    stream = container.client.generate(STORY, suppress_eos=True)
    next(stream)
    container.terminate()
    eventually(lambda: not container.client.health())
    result = container.execute(*check)
    assert (result.returncode, result.stdout) == (1, "NOT_SERVING\n")
    stream.close()


def test_it_is_not_root_and_writes_only_to_its_volume(container):
    container.client.complete(STORY, max_tokens=4, json_schema={"type": "string"})
    assert container.execute("id", "-u").stdout == "10001\n"
    assert list(image_config()["Volumes"]) == ["/cache"]
    program = "from huggingface_hub import constants; print(constants.HF_HOME)"
    assert container.execute("python", "-c", program).stdout.startswith("/cache/")
    # The server's user would own any file that the server had written.
    owned = container.execute("find", "/", "-xdev", "-user", "10001").stdout.split()
    assert {path for path in owned if not path.startswith("/cache")} == {"/run/tokenwire"}


def test_it_holds_both_engines_and_neither_a_compiler_nor_cuda(container):
    wanted = {"libllama.so", "libtorch_cpu.so"}
    unwanted = {"cc1*", "cc", "as", "ld", "ninja", "pip", "uv", "libtorch_cuda.so", "libcudart*"}
    names = " -o ".join(f"-name {name}" for name in wanted | unwanted)
    found = container.execute("find", "/opt", "/usr", "!", "-type", "d", "(", *names.split(), ")")
    assert {path.rpartition("/")[2] for path in found.stdout.split()} == wanted


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's extensions")
def test_it_is_built_for_x86_64_v3_and_not_for_this_machine(container):
    if NATIVE_LABEL in (image_config()["Labels"] or {}):
        pytest.skip("the image was built with --native")
    program = "import llama_cpp; print(llama_cpp.llama_print_system_info())"
    features = set(re.findall(r"(\w+) = 1", container.execute("python", "-c", program).stdout))
    instructions = features - {"LLAMAFILE", "OPENMP", "REPACK"}
    assert instructions == {"SSE3", "SSSE3", "AVX", "AVX2", "BMI2", "F16C", "FMA"}


def test_the_readme_builds_and_runs_it(models):
    """Only the names, the port, the folders and the model differ from the README."""
    if builder() != "docker":
        pytest.skip("the README's commands need a Docker engine")
    name, port = f"tokenwire-test-{secrets.token_hex(4)}", free_port()
    build, run = commands("README.md", "docker")
    run = run.replace(":50051:", f":{port}:").replace("tokenwire:/cache", f"{models}:/models:ro")
    run = run.replace('"$PWD/secrets"', str(models))
    run = re.sub(r"\S+\.gguf", "/models/smol.gguf", run)
    build, run = (
        shlex.split(c.replace("\\\n", "").replace("tokenwire ", f"{name} ")) for c in (build, run)
    )
    subprocess.run(build, cwd=ROOT, check=True)
    with subprocess.Popen(run) as process, Endpoint() as server:
        server.connect(f"127.0.0.1:{port}")
        server.stop = process.terminate
        eventually(lambda: server.is_ready() or process.poll() is not None, START_TIMEOUT)
        with Client(server.target, token=TOKEN) as client:
            assert client.complete(STORY, min_tokens=4, max_tokens=4).usage.completion_tokens == 4
    assert process.returncode == 0
    subprocess.run(["docker", "rmi", name], check=True)
