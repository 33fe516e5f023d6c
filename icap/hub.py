"""Finding a model's files in a folder or on the hub, and explaining a failed download."""

from pathlib import Path

from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

from icap.errors import UserError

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


def download_remedy(error: BaseException | None) -> str:
    """Look through an error and its causes for one that has a remedy of its own."""
    while error:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", getattr(error, "code", None))
        for sign, remedy in _REMEDIES.items():
            if sign == status or (isinstance(sign, str) and sign in str(error)):
                return remedy
        error = error.__cause__ or error.__context__
    return "Check the name, the connection and the free space, and run the command again."


def find(name: str | Path, *filenames: str) -> Path:
    """Return the first of these files that the folder or the hub repository has.

    The hub is asked only if none of the files is in its cache, so a cached model needs no network.
    """
    if not (path := find_optional(name, *filenames)):
        raise UserError(f"the model {name} has no {' or '.join(filenames)}")
    return path


def find_optional(name: str | Path, *filenames: str) -> Path | None:
    if isinstance(name, Path) or Path(name).is_dir():
        return next((Path(name, own) for own in filenames if Path(name, own).is_file()), None)
    try:
        cached = [try_to_load_from_cache(name, filename) for filename in filenames]
        if paths := [Path(path) for path in cached if isinstance(path, str)]:
            return paths[0]
        # The cache also remembers the files that the hub lacks. None means that it does not know.
        for filename in (own for own, path in zip(filenames, cached, strict=True) if path is None):
            try:
                return Path(hf_hub_download(name, filename))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):  # The hub is out of reach.
                    raise
    except errors.HFValidationError:
        raise UserError(f"the model {name} is neither a folder nor a name on the hub") from None
    except Exception as error:  # The type depends on the hub's HTTP library, which varies.
        raise UserError(
            f"could not download {name} ({type(error).__name__}). {download_remedy(error)}"
        ) from None
    return None
