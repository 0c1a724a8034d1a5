"""Run another project's tool with its calls to outside hosts off, and check that it made none."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.servers import START_TIMEOUT
from tools.engine_environments import ecosystem_python

_HERE = Path(__file__).parent
_OFFLINE = {
    # The hub would be asked for newer files, and told of each data set that is loaded.
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_EVALUATE_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    # LiteLLM would fetch these tables. It ships tiktoken's vocabulary, which LangChain loads only
    # to count tokens.
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    # Otherwise it reads a `.env` file, and may use a Rust client that the guard would not see.
    "LITELLM_MODE": "PRODUCTION",
    "LITELLM_RUST": "0",
    "LANGSMITH_TRACING": "false",
}


def run_tool(folder, url, *arguments):
    """Run the tools' Python in `folder`, and return its output.

    It must reach the server at `url` and nothing else. With no `url`, it must reach nothing.
    """
    server, log = url.removeprefix("http://") if url else "", folder / "addresses"
    # The developer's keys, proxies and caches stay out of it.
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "PYTHONPATH": str(_HERE / "guard"),
        "GUARD_SERVER": server,
        "GUARD_LOG": str(log),
    }
    result = subprocess.run(
        [ecosystem_python(), *map(str, arguments)],
        cwd=folder,
        env=variables | _OFFLINE,
        capture_output=True,
        encoding="utf-8",
        timeout=START_TIMEOUT,
        check=False,
    )
    lines = set(log.read_text().splitlines())
    assert "guarded" in lines, "the guard did not load"
    strays = lines - {"guarded", server}
    assert not strays, f"the tool tried to reach {', '.join(sorted(strays))}"
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    assert not server or server in lines, "the guard did not see the tool's connections"
    return result.stdout


def run_program(folder, url, name, **given):
    """Run a file of `programs/`, which takes and prints JSON."""
    given = json.dumps({"base_url": f"{url}/v1", **given})
    return json.loads(run_tool(folder, url, _HERE / "programs" / name, given).splitlines()[-1])
