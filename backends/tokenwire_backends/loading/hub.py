"""Download from the hub, through its own cache, token, mirror and offline variables.

Its library is imported late: a local model should not pay its time and memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from tokenwire_backends.errors import LoadError, first_line


def files(repo: str, revision: str | None, paths: Sequence[PurePosixPath]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    with _hub_errors(repo, revision, paths[0]):
        return [Path(hf_hub_download(repo, str(path), revision=revision)) for path in paths]


def snapshot(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    with _hub_errors(repo, revision):
        try:
            folder = snapshot_download(
                repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        except errors.LocalEntryNotFoundError as error:
            # We are offline, and another tool cached fewer files than we ask for. They may be
            # enough.
            if not (folder := getattr(error, "snapshot_path", "")):
                raise
    return Path(folder)


@contextmanager
def _hub_errors(repo: str, revision: str | None, file: object = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        hint = "accept its terms on the hub, then set HF_TOKEN"
        raise LoadError(f"{repo} is gated; {hint}") from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{repo} has no revision {revision}; check --revision") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        hint = "check the name, and set HF_TOKEN if it is private"
        raise LoadError(f"{repo} is neither on disk nor on the hub; {hint}") from error
    except errors.LocalEntryNotFoundError as error:
        hint = "check the name, the network, HF_ENDPOINT and HF_HUB_OFFLINE"
        raise LoadError(f"{repo} is not cached and the hub did not serve it; {hint}") from error
    except errors.EntryNotFoundError as error:
        raise LoadError(f"{repo} has no file {file}; check the name") from error
    except Exception as error:
        raise LoadError(f"cannot download {repo} ({first_line(error)}); try again") from error
