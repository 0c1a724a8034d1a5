"""Download from the hub, through its own cache, token, mirror and offline variables.

Its library is imported late: a local model should not pay its time and memory.
"""

import fcntl
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PurePosixPath

from tokenwire_backends.errors import LoadError, first_line

log = logging.getLogger(__name__)

# The library gives each attempt a file with a random infix, so it never resumes one of these.
_PARTIAL_FILES = "blobs/*.*.incomplete"
_ABANDONED_SECONDS = 60


def files(repo: str, revision: str | None, paths: Sequence[PurePosixPath]) -> list[Path]:
    from huggingface_hub import hf_hub_download

    with _hub_errors(repo, revision, paths[0]), _tidy_cache(repo):
        return [Path(hf_hub_download(repo, str(path), revision=revision)) for path in paths]


def snapshot(repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    with _hub_errors(repo, revision), _tidy_cache(repo):
        try:
            folder = snapshot_download(
                repo,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
                local_files_only=not _hub_answers(repo),
            )
        except errors.LocalEntryNotFoundError as error:
            # We are offline, and another tool cached fewer files than we ask for. They may be
            # enough.
            if not (folder := getattr(error, "snapshot_path", "")):
                raise
    return Path(folder)


def discard_open_downloads() -> None:
    """Delete the files that this process is still downloading. Call this just before it exits."""
    import psutil

    with suppress(OSError, psutil.Error):
        for file in psutil.Process().open_files():
            if Path(file.path).match(_PARTIAL_FILES):
                Path(file.path).unlink(missing_ok=True)


@cache
def _hub_answers(repo: str) -> bool:
    """The library lists a repository with no timeout, so it is asked one question with one."""
    from huggingface_hub import constants, errors, model_info

    try:
        model_info(repo, revision=constants.DEFAULT_REVISION, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled):
        pass  # The download meets the same refusal at once, and knows what to make of it.
    except Exception as error:  # The HTTP client, and so its errors, differ between releases.
        log.info("the hub does not answer (%s); looking in the cache", first_line(error))
        return False
    return True


@contextmanager
def _tidy_cache(repo: str) -> Iterator[None]:
    """Delete what killed downloads left: first to make room, and then what was too fresh before."""
    _discard_abandoned_downloads(repo)
    yield
    _discard_abandoned_downloads(repo)


def _discard_abandoned_downloads(repo: str) -> None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    root, name = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
    for partial in (root / name).glob(_PARTIAL_FILES):
        etag = partial.name.partition(".")[0]
        with suppress(OSError), (root / ".locks" / name / f"{etag}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Some network file systems grant a lock that another host holds.
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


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
