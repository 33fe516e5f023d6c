"""The authors' data files, fetched on first use and checked against their SHA-256 sums."""

import hashlib
import urllib.request
from http.client import HTTPException
from pathlib import Path

from errors import UserError, download_remedy, tell
from files import atomic, read_text

COMMIT = "26f0fbfc5eebe99524d8d773a17533eb1ee57b8d"
URL = f"https://raw.githubusercontent.com/sunlab-osu/IterPrompt/{COMMIT}"
# ruff: noqa: E501
SHA256 = {
    "dataset_2wiki_0.1/RD_Oracle/test.source": "0e2e367e828a06400f1f7c068700007074393db6a907054bbb915b54bd170739",
    "dataset_2wiki_0.1/RD_Oracle/test.target": "df4cb127e4a5b022702cfa58cc3358903782ac72c9a51249df3fed3a80130bc9",
    "dataset_2wiki_0.1/RD_Oracle/train.source": "48799af8833577724b021162bc62fc162d748188a162c03ff44192fb68559b32",
    "dataset_2wiki_0.1/RD_Oracle/train.target": "8ea2263bfbe55083127250f5d63978ef10435d9364b2a476849f4022a28e976e",
    "dataset_2wiki_0.1/RD_Oracle/valid.source": "9f5a45843951b41a94955d7122128afc4629de5c11995b599747ad384d455325",
    "dataset_2wiki_0.1/RD_Oracle/valid.target": "f7319ba5ed857e65a9b2e16b3af7aeec5e01101aaa11adedd62b3c02c265e7be",
    "dataset_lot/IP_single/test.target": "ce9e780d849da79e47c97c1e27d159488eed9d3ef7542b06f1754bf0dc5ae3d1",
    "dataset_lot/IP_single/train.target": "daf42edb5770fbc1a0d2eb9e3c15335ba5a241bb9b3f147c7e2d91a2a6d5859f",
    "dataset_lot/IP_single/valid.target": "b80116024368357a0f26874ffc0d5dfe434efb8ad1f6b0328117e92dd45f7f5d",
    "dataset_lot/KE/train.source": "4763b69b8d07afe4317910b1ef65ad0bf1434cf7940770513f3eaaa791a73b0c",
    "dataset_lot/KE/train.target": "0570d49a6974e447942fcd3ddbf792faaa2f4938eaf94b546a03db149ae30b12",
    "dataset_lot/RD_Oracle/test.source": "ebd588b134b0c1193a198873400db672e7f31d71812511c48461e8cf8f693531",
    "dataset_lot/RD_Oracle/test.target": "fcfc2e7c2961d372208be9d8f424dfd2a141aec9e476a2ad664b952d2c56d143",
    "dataset_lot/RD_Oracle/train.source": "88b74569f192cc1e155f25d4aa9fe6d587f1bebecea07862d8a79d51eae272a8",
    "dataset_lot/RD_Oracle/train.target": "436b6f57de79a60821f0075a2ec7597da16c8835c679c17c28e4e2966d0e20df",
    "dataset_lot/RD_Oracle/valid.source": "c4faee0eee8862c6da87bd2acb10d883e7b0aa40ded5031d712451d04ece3a8b",
    "dataset_lot/RD_Oracle/valid.target": "9d79027302ef1704c4b943dfd5be4d17381c01b201583dd29a5f41cbdbcec986",
    "dataset_r4c/KE/train.source": "03d5f01d1f0d698ca350e9bc755c9137e4abfa364e2db6dd859f96b572ce1997",
    "dataset_r4c/KE/train.target": "091ff7b6783a3c4e96987f5f56c45ffaa8879ec2ac8761d340ac309617ac6133",
    "dataset_r4c/RD_Oracle/test.source": "248d765b927d66117e5801e439e13787193fe95f43f719128a0fa6bc37a4996d",
    "dataset_r4c/RD_Oracle/test.target": "d5da3b3608a90e7ed65a3c0376dc22aa99b0d98891acb5c9d1db3b3da437061b",
    "dataset_r4c/RD_Oracle/train.source": "3be4392b45f9e6bf4c29ba83035ebf1b49755b9b7568c1233943cbf32ab8109a",
    "dataset_r4c/RD_Oracle/train.target": "8b1f8e0c335eb7829bb444b8a55207a10c256eb968cab771360d6dfa55acefda",
    "dataset_r4c/RD_Oracle/valid.source": "0bba32c85d9c785d26d7fdc325711333461185f6a5b335d403e49ca25a23b9ab",
    "dataset_r4c/RD_Oracle/valid.target": "1cd984a3368701cb5a707924999d336b6c07146c66e195a2afb431d529bb31bc",
}


def fetch_lines(data_dir: Path, name: str) -> list[str]:
    """Return the lines of one file. A file that is already there is used without the network."""
    path = data_dir / name
    if not path.exists():
        _download(name, path)
    # A copy that gained a BOM, CRLF or blank lines on its way here is still the same data.
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if hashlib.sha256("\n".join([*lines, ""]).encode()).hexdigest() != SHA256[name]:
        raise UserError(f"{path} has the wrong checksum. Delete it to have it downloaded again.")
    return lines


def _download(name: str, path: Path) -> None:
    url = f"{URL}/{name}"
    tell(f"downloading {url}")
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        remedy = download_remedy(error, "Check the connection.")
        raise UserError(
            f"could not download {url}: {error}. {remedy} You can also save the file as {path}."
        ) from None
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        raise UserError(f"{url} arrived with the wrong checksum and was not kept. Try again.")
    with atomic(path) as partial:
        partial.write_bytes(content)
