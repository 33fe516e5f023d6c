"""Finding a model's files in a folder or on the hub, and explaining a failed download."""

import errno
import re
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError

from icap.errors import UserError

# A network file system may refuse locks with one of these numbers. 524 is Linux's ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
_HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
_REMEDIES = {
    "CERTIFICATE_VERIFY_FAILED": "The server's certificate could not be verified. Behind a proxy, "
    "set SSL_CERT_FILE and REQUESTS_CA_BUNDLE to its certificate. On a Mac, run Python's "
    "Install Certificates.command.",
    401: "Check the name. If the model is private or gated, set HF_TOKEN to a valid token. If it "
    "is public, unset HF_TOKEN or log out, as the token may have expired.",
    403: "Access was refused. If the model is gated, accept its terms on its page, and set "
    "HF_TOKEN to a token that may read it.",
    404: "Check the name, or give a folder that holds the files.",
    429: "The server has had too many requests from this address. Wait a few minutes. For a "
    "model, you can also set HF_TOKEN, or share one downloaded folder.",
}


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def download_remedy(error: BaseException) -> str:
    """Look through an error and its causes for one that has a remedy of its own."""
    for cause in _causes(error):
        if getattr(cause, "errno", None) in _NO_LOCKS:
            return "This file system has no locks. Set HF_HOME to a folder on a local disk."
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", getattr(cause, "code", None))
        for sign, remedy in _REMEDIES.items():
            if sign == status or (isinstance(sign, str) and sign in str(cause)):
                return remedy
    return "Check the name, the connection and the free space, and run the command again."


def pinned(name: str) -> str:
    """Add a commit to a name on the hub, as in "facebook/bart-base@aadd2ab…".

    All of a model's files then come from that commit, whatever is published meanwhile. The name may
    end in "@" and a branch, a tag or a commit, which the hub resolves. A folder's name stays.
    """
    if Path(name).is_dir():
        return name
    repository, _, given = name.partition("@")
    if not re.fullmatch(_HUB_NAME, repository):
        raise UserError(f"the model {name} is neither a folder nor a name on the hub")
    wanted = (repository, given or None, "config.json")
    config = _cached(*wanted) or _download(*wanted)
    if not config:
        raise UserError(f"the model {name} has no config.json. {_REMEDIES[404]}")
    return f"{repository}@{config.parent.name}"  # The cache has a folder for each commit.


def look_for(name: str | Path, *filenames: str, download: bool = True) -> Path | None:
    """Return the first of these files that the folder or the hub repository has, if any.

    The hub is asked only if none of the files is in its cache, so a cached model needs no network.
    """
    if isinstance(name, Path) or Path(name).is_dir():
        paths = (Path(name, filename) for filename in filenames)
        return next((path for path in paths if path.is_file()), None)
    repository, commit = pinned(name).split("@")
    for get in (_cached, _download) if download else (_cached,):
        for filename in filenames:
            path = get(repository, commit, filename)
            if path:
                return path
    return None


def find(name: str | Path, *filenames: str) -> Path:
    """Return the first of these files that the model has. Refuse a model that has none."""
    path = look_for(name, *filenames)
    if not path:
        raise UserError(f"the model {name} has no {' or '.join(filenames)}. {_REMEDIES[404]}")
    return path


def _cached(repository: str, revision: str | None, filename: str) -> Path | None:
    path = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(path) if isinstance(path, str) else None


def _download(repository: str, revision: str | None, filename: str) -> Path | None:
    """Return None if the hub lacks the file. Any other failure ends the search at once."""
    if try_to_load_from_cache(repository, filename, revision=revision) is _CACHED_NO_EXIST:
        return None
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except Exception as error:  # The type depends on the hub's HTTP library, which varies.
        remedy = download_remedy(error)
        if constants.HF_HUB_OFFLINE:
            remedy = (
                f"Its {filename} is not in the cache, and HF_HUB_OFFLINE is set. Unset that once, "
                "where there is a network, or give a folder that holds the model."
            )
        # A server that gave us config.json lets us in. Some mirrors say 403 for a file they lack.
        is_let_in = filename != "config.json" and not _is_gated(error)
        is_mirrors_403 = is_let_in and remedy == _REMEDIES[403]
        if remedy == _REMEDIES[404] or is_mirrors_403:
            return None
        cause = type(error).__name__
        raise UserError(f"could not download {repository} ({cause}). {remedy}") from None


def _is_gated(error: BaseException) -> bool:
    return any(isinstance(cause, GatedRepoError) for cause in _causes(error))
