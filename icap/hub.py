"""Finding a model's files in a folder or on the hub, and explaining a failed download."""

import re
from itertools import islice
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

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


def find(name: str | Path, *filenames: str, beside: tuple[str, ...] = ()) -> Path:
    """Return the first of these files that the folder or the hub repository has.

    The hub is asked only if none of the files is in its cache, so a cached model needs no network.
    A download also brings those files of `beside` that the repository has.
    """
    if isinstance(name, Path) or Path(name).is_dir():
        found = [Path(name, own) for own in filenames if Path(name, own).is_file()]
    elif not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"the model {name} is neither a folder nor a name on the hub")
    else:
        cached = (try_to_load_from_cache(name, filename) for filename in filenames)
        if not (found := [Path(path) for path in cached if isinstance(path, str)]):
            for filename in beside:
                _download(name, filename)
            found = list(islice(filter(None, (_download(name, own) for own in filenames)), 1))
    if not found:
        raise UserError(f"the model {name} has no {' or '.join(filenames)}. {_REMEDIES[404]}")
    return found[0]


def _download(name: str, filename: str) -> Path | None:
    """Return None if the hub lacks the file. Any other failure ends the search at once."""
    try:
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # The type depends on the hub's HTTP library, which varies.
        if (remedy := download_remedy(error)) == _REMEDIES[404]:
            return None
        raise UserError(f"could not download {name} ({type(error).__name__}). {remedy}") from None
