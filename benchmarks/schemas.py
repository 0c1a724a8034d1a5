"""Run JSONSchemaBench's schemas and instances through the server's own preprocessing.

`python -m benchmarks.schemas FOLDER` takes a checkout of guidance-ai/jsonschemabench. Each schema
is planned as a request, under the server's limits. Each instance is then fed to the grammar as an
answer's tokens, and to the check that ends an answer.
"""

import argparse
import json
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.tables import print_table
from tokenwire_backends import TOKEN_CAPABILITIES, ModelInfo
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_backends.loading.tokenizer import HubTokenizer
from tokenwire_server.app.loading import ModelSetup
from tokenwire_server.constraints.constraint import GrammarConstraint
from tokenwire_server.core.errors import CallError
from tokenwire_server.core.types import ConstraintSpec, Request
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.settings import Settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELD = "constraint.json_schema"
COLUMNS = (
    *("schemas", "accepted", "invalid instances", "pass the grammar", "pass both"),
    *("valid instances", "fail the grammar", "fail the check"),
)


class Corpus:
    def __init__(self, *, verbose: bool) -> None:
        hub = AutoTokenizer.from_pretrained(MODEL)
        self._tokenizer, self._end = HubTokenizer(hub, len(hub)), hub.eos_token_id
        info = ModelInfo(
            context_length=2**20,
            max_concurrent=1,
            end_ids=frozenset([self._end]),
            capabilities=TOKEN_CAPABILITIES,
            chat_template=None,
            sampling_defaults={},
            fingerprint="",
            revision="",
            device="cpu",
            quantization="none",
            versions={},
        )
        setup = ModelSetup(Settings(model=MODEL))
        self._preprocessor = setup.for_generation(info, self._tokenizer, Hooks([]))
        self._verbose = verbose
        self.counts: dict[str, Counter[str]] = defaultdict(Counter)
        self.causes = Counter[tuple[str, str]]()

    def run(self, path: Path, group: str) -> None:
        case, counts = json.loads(path.read_text()), self.counts[group]
        source = json.dumps(case["schema"], ensure_ascii=False)
        request = Request(prompt="JSON:", constraint=ConstraintSpec(json_schema=source))
        counts["schemas"] += 1
        try:
            constraint = self._preprocessor.plan(request).job.constraint
        except CallError as error:
            self._note(path, "refused", error.description)
            return
        assert isinstance(constraint, GrammarConstraint)
        counts["accepted"] += 1
        for test in case.get("tests", ()):
            text = json.dumps(test["data"], ensure_ascii=False, separators=(",", ":"))
            obstacle = self._obstacle(constraint.copy(), text)
            violation = constraint.validate([(FIELD, text)]).result()
            if not test["valid"]:
                counts["invalid instances"] += 1
                counts["pass the grammar"] += not obstacle
                counts["pass both"] += not (obstacle or violation)
                if not obstacle:
                    self._note(
                        path, "left to the check", violation.keyword if violation else "none"
                    )
                continue
            counts["valid instances"] += 1
            if violation:
                counts["fail the check"] += 1
                self._note(path, "fails the check", violation.keyword, violation.message)
            elif obstacle:
                counts["fail the grammar"] += 1
                self._note(path, "fails the grammar", _cause(obstacle), obstacle[-80:])

    def _obstacle(self, constraint: GrammarConstraint, text: str) -> str:
        """Return the text up to the token that the grammar rejects, or nothing if there is none."""
        ids = self._tokenizer.encode_plain(text, after_special=True)
        constraint.extend([*ids, self._end])
        try:
            constraint.forced()
        except ConstraintFailed as failure:
            pieces, end = self._tokenizer.vocabulary.pieces, getattr(failure, "index", len(ids))
            return b"".join(pieces[id_] for id_ in ids[: end + 1]).decode(errors="replace")
        return ""

    def _note(self, path: Path, outcome: str, cause: str, detail: str = "") -> None:
        self.causes[outcome, re.sub(r"\S*[/#]\S*|\b\d+ (?=bytes|subschemas)", "…", cause)[:70]] += 1
        if self._verbose:
            print(path.name, outcome, cause[:300], detail, sep=" | ", file=sys.stderr)


def _cause(obstacle: str) -> str:
    """Tell from where the grammar stopped an instance what it objected to."""
    if re.search(r'[{,]"(?:[^"\\]|\\.)*(?:"|":.?.?)?$|",$|[\]}el\d],"?$', obstacle):
        return "a key that is not listed, or a required key out of order"
    return "a number" if re.search(r"\d[\d.e+-]*[,\]}]*$", obstacle) else "another value"


def _row(name: str, counts: Counter[str]) -> list[str]:
    cells = [f"{counts[column]:,}" for column in COLUMNS]
    cells[1] += f" ({counts['accepted'] / counts['schemas']:.1%})"
    return [name, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only each Nth schema")
    parser.add_argument("--verbose", action="store_true", help="name each schema that falls short")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("maskbench/data/*.json"))):
        sys.exit(f"error: {options.folder} has no maskbench/data; give a checkout of the corpus")
    real = sorted(each.name for each in (options.folder / "data").iterdir() if each.is_dir())
    corpus = Corpus(verbose=options.verbose)
    for path in paths[:: options.every]:
        group = path.name.partition("---")[0]
        corpus.run(path, group if group in real else "others")
    sets = {name: corpus.counts[name] for name in real}
    sets |= {"all of these": sum(sets.values(), Counter()), "others": corpus.counts["others"]}
    print_table("Sets", ("set", *COLUMNS), (_row(*each) for each in sets.items() if each[1]))
    causes = sorted(corpus.causes.most_common(), key=lambda each: each[0][0])
    print_table("Causes", ("outcome", "cause", "count"), ([*key, str(n)] for key, n in causes))


if __name__ == "__main__":
    main()
