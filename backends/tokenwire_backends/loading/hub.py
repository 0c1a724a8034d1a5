"""Download from the hub, through its own cache, token, mirror and offline variables.

Its library is imported late: a local model should not pay its time and memory.
"""

import fcntl
import glob
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.loading.names import cached_snapshot

log = logging.getLogger(__name__)

# The library gives each attempt a file with a random infix, so it never resumes one of these.
_PARTIAL_FILES = "blobs/*.*.incomplete"
_ABANDONED_SECONDS = 60


def listing(repo: str, revision: str | None) -> list[Path]:
    """Return the paths of a repository's files, or of the cached ones if the hub will not say."""
    from huggingface_hub import constants, errors, model_info

    try:
        with _hub_errors(repo, revision):
            if constants.HF_HUB_OFFLINE or not _hub_answers(repo):
                raise errors.LocalEntryNotFoundError(repo)
            info = model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except LoadError:
        if cached := cached_listing(repo, revision):
            log.info("the hub does not list %s, so only its cached files count", repo)
            return cached
        raise
    return [Path(file.rfilename) for file in info.siblings or []]


def cached_listing(repo: str, revision: str | None) -> list[Path]:
    with _hub_errors(repo, revision):
        folder = cached_snapshot(_cache_folder(repo), revision)
    if not folder:
        return []
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]


def files(repo: str, revision: str | None, paths: Sequence[Path]) -> list[Path]:
    """Download files one by one, which needs no listing, and return where they are."""
    from huggingface_hub import hf_hub_download

    def download(path: Path) -> Path:
        with _hub_errors(repo, revision, path):
            offline = not _hub_answers(repo)
            return Path(
                hf_hub_download(repo, str(path), revision=revision, local_files_only=offline)
            )

    with _hub_errors(repo, revision), _tidy_cache(repo):
        return list(map(download, paths))


def snapshot(repo: str, revision: str | None, paths: Sequence[Path]) -> Path:
    """Download files in parallel, and return their snapshot, a folder named after its commit."""
    from huggingface_hub import snapshot_download

    with _hub_errors(repo, revision), _tidy_cache(repo):
        folder = snapshot_download(
            repo,
            revision=revision,
            allow_patterns=[glob.escape(str(path)) for path in paths],
            local_files_only=not _hub_answers(repo),
        )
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


def _cache_folder(repo: str) -> Path:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))


def _discard_abandoned_downloads(repo: str) -> None:
    folder = _cache_folder(repo)
    locks = folder.parent / ".locks" / folder.name
    for partial in folder.glob(_PARTIAL_FILES):
        etag = partial.name.partition(".")[0]
        with suppress(OSError), (locks / f"{etag}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Some network file systems grant a lock that another host holds.
            if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                partial.unlink()


@contextmanager
def _hub_errors(repo: str, revision: str | None, file: object = "") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except LoadError:
        raise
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
