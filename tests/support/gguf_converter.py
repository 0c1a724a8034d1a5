"""llama.cpp's own converter, in one process for many models.

It needs the `gguf` package of its own source tree, so it cannot share the tests' process.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tools import artifacts
from tools.workspace import ROOT


@contextmanager
def converter():
    """Give a function that writes a folder's model in float32, and returns the file's path."""
    command = [sys.executable, "-m", __name__, artifacts.llama_cpp_source()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:

        def convert(folder, **flags):
            print(json.dumps([str(folder), flags]), file=process.stdin, flush=True)
            assert (error := process.stdout.readline()) == "\n", error
            return folder.with_suffix(".gguf")

        yield convert


def _convert(folder, flags):
    import conversion
    import gguf

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind, target = conversion.get_model_class(name), folder.with_suffix(".gguf")
    kind.no_mtp = flags.pop("no_mtp", False)
    # llama.cpp would look for Phi-3's special tokens in a model that has its name.
    model = kind(folder, gguf.LlamaFileType.ALL_F32, target, eager=True, model_name="tiny", **flags)
    # Most architectures insist on a published vocabulary, and the tiny models share a small one.
    model.set_vocab = model._set_vocab_sentencepiece
    model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        folder, flags = json.loads(line)
        try:
            _convert(Path(folder), flags)
        except Exception as error:
            replies.write(repr(error))
        print(file=replies, flush=True)
