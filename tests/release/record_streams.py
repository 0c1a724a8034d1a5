"""Record streams of a release, for `test_stored_streams.py`. Run this once for each new version of
the resume token, in a checkout whose history has the commit:

    python -m tests.release.record_streams COMMIT
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.release.releases import check_out
from tests.release.streams import CASES, FOLDER, resumed, serving
from tokenwire import Completion


def record(client, request):
    """Return a whole answer, and how much of it was still unsent after each token."""
    whole = Completion.join(client.generate(**request))
    stream = {"resume_token": whole.choices[0].start.resume_token, "token_ids": whole.token_ids}
    rests = (resumed(client, request, stream, cut) for cut in range(len(whole.token_ids)))
    unsent = [[len(rest.text), len(rest.reasoning), len(rest.tool_calls)] for rest in rests]
    ending = {"message": whole.message, "finish_reason": whole.finish_reason}
    return stream | ending | {"unsent": unsent}


def main(commit):
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        release = check_out(commit, Path(folder))
        with serving(release) as client_of:
            for name, (server, request) in CASES.items():
                lines.append(json.dumps({"case": name} | record(client_of(server), request)))
    (FOLDER / f"{commit}.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
