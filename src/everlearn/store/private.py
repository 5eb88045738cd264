"""A learner's `private/` folder, which holds every file that could identify a row.

It also holds the learner's random secret. The secret keys the hashes, and encrypts the few sensitive fields, that are
stored outside this folder. With a passphrase in EVERLEARN_KEY, the secret and the folder's files are encrypted too.
"""

import base64
import functools
import hashlib
import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from everlearn.errors import InputError
from everlearn.store import files

KEY_VARIABLE = "EVERLEARN_KEY"
_CHUNK_BYTES = 1 << 26  # files are encrypted in chunks, because the cipher rejects an input of 2 GB
_TAG_BYTES = 16  # AES-SIV adds this authentication tag to each chunk
_CIPHER_KEY_BYTES, _HASH_KEY_BYTES = 64, 32  # the two parts of the secret, in that order


class PrivateFolder:
    """Reads and writes the files in private/, and hashes and encrypts values with its secret."""

    def __init__(self, path: Path) -> None:
        self.path, self._key_file = path, path / "key.json"

    def create(self) -> None:
        """Create the folder and its secret, unless they exist. The folder is encrypted if EVERLEARN_KEY is set."""
        if self._key_file.exists():
            return
        secret, salt = secrets.token_bytes(_CIPHER_KEY_BYTES + _HASH_KEY_BYTES), None
        if (passphrase := os.environ.get(KEY_VARIABLE)) is not None:
            check_passphrase()
            salt = secrets.token_hex(16)
            secret = _passphrase_cipher(passphrase, salt).encrypt(secret, None)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write_bytes(self._key_file, json.dumps({"salt": salt, "secret": secret.hex()}).encode())

    def restrict(self) -> None:
        """Make the folder owner-only. Every writer does this, because archives and git lose the permissions."""
        with suppress(FileNotFoundError, PermissionError):  # some network disks do not support permissions
            self.path.chmod(0o700)

    def state(self) -> Literal["absent", "unreadable", "unencrypted", "encrypted"]:
        """Describe the folder. It is unreadable if this user has no permission, or if its key file is damaged."""
        try:
            return "encrypted" if json.loads(self._key_file.read_bytes())["salt"] else "unencrypted"
        except FileNotFoundError:
            return "absent"
        except (OSError, ValueError, KeyError, TypeError):
            return "unreadable"

    def holds_only_key(self) -> bool:
        """Return whether the folder exists and has nothing in it but its secret."""
        return self.path.is_dir() and all(
            path.name.startswith(("key.json", files.TEMPORARY)) for path in self.path.iterdir()
        )

    def is_open(self) -> bool:
        """Return whether this process can read the files, which takes permission and any passphrase."""
        try:
            self._secret()
        except InputError:
            return False
        return True

    def _secret(self) -> bytes:
        """Read and decrypt the secret, or raise an error that says why this process cannot."""
        try:
            record = json.loads(self._key_file.read_bytes())
            secret, salt = bytes.fromhex(record["secret"]), record["salt"]
        except FileNotFoundError:
            raise InputError(
                f"{self.path.parent} has no private/ folder, so it can answer but cannot be changed. "
                "Run this command on the learner that it was copied from, or put private/ back.",
                path=str(self.path),
            ) from None
        except PermissionError:
            raise InputError(
                f"Only its owner can read {self.path}. Run this command as that user.", path=str(self.path)
            ) from None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"{self._key_file} is damaged. Restore it from a copy.", path=str(self._key_file)
            ) from None
        if not salt:
            return secret
        if not (passphrase := os.environ.get(KEY_VARIABLE)):
            raise InputError(
                f"{self.path} is encrypted. Set {KEY_VARIABLE} to the key that it was created with.",
                path=str(self.path),
            )
        try:
            return _passphrase_cipher(passphrase, salt).decrypt(secret, None)
        except InvalidTag:
            raise InputError(
                f"{KEY_VARIABLE} is not the key of {self.path}. Set it to the right one.", path=str(self.path)
            ) from None

    def _cipher(self) -> AESSIV:
        return AESSIV(self._secret()[:_CIPHER_KEY_BYTES])

    def keyed_hash(self, content: bytes | str) -> str:
        """Return an HMAC of `content`. Unlike a plain hash, it cannot confirm a guess without the secret."""
        data = content.encode() if isinstance(content, str) else content
        return hmac.digest(self._secret()[_CIPHER_KEY_BYTES:], data, "sha256").hex()

    def checksum(self, name_hash: str) -> str:
        """Return one byte of a keyed hash. It tells a repeated `forget` from a typo, but cannot confirm a name."""
        return self.keyed_hash(name_hash)[:2]

    def seal(self, value: Any) -> str:
        """Encrypt a small JSON value for a record that is stored outside this folder."""
        return base64.b64encode(self._cipher().encrypt(json.dumps(value).encode(), None)).decode()

    def unseal(self, text: str) -> Any:
        """Decrypt the result of `seal`, or return None if this process does not have the right secret."""
        try:
            return json.loads(self._cipher().decrypt(base64.b64decode(text), None))
        except (InputError, InvalidTag, ValueError):
            return None

    def write(self, path: Path, content: bytes) -> None:
        """Write a file inside the folder atomically, and encrypt it if the folder is encrypted."""
        if self.state() == "encrypted":
            cipher = self._cipher()
            content = b"".join(cipher.encrypt(chunk, None) for chunk in _chunks(content, _CHUNK_BYTES))
        self._write_bytes(path, content)

    def read(self, path: Path) -> bytes:
        """Return a file's plain content. Callers check its hash, which detects chunks that are lost or reordered."""
        self._secret()  # first, so that a folder that is absent or locked is not reported as damaged
        try:
            content = path.read_bytes()
            if self.state() != "encrypted":
                return content
            cipher = self._cipher()
            return b"".join(cipher.decrypt(chunk, None) for chunk in _chunks(content, _CHUNK_BYTES + _TAG_BYTES))
        except FileNotFoundError:
            raise files.damaged(path, "it is missing") from None
        except (InvalidTag, ValueError):
            raise files.damaged(path, "its content is not what was written") from None

    def _write_bytes(self, path: Path, content: bytes) -> None:
        for parent in reversed(path.relative_to(self.path).parents):
            (self.path / parent).mkdir(mode=0o700, exist_ok=True)
        with files.replacing(path, mode=0o600) as temporary:
            temporary.write_bytes(content)


def check_passphrase() -> None:
    """Raise if EVERLEARN_KEY is empty. A missing CI secret looks like that, and must not turn encryption off."""
    if os.environ.get(KEY_VARIABLE) == "":
        raise InputError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to leave private/ unencrypted.")


def _chunks(content: bytes, size: int) -> list[memoryview]:
    view = memoryview(content)
    return [view[start : start + size] for start in range(0, len(view), size)]


@functools.lru_cache(maxsize=8)  # scrypt is slow by design
def _passphrase_cipher(passphrase: str, salt: str) -> AESSIV:
    key = hashlib.scrypt(os.fsencode(passphrase), salt=salt.encode(), n=2**17, r=8, p=1, maxmem=2**28, dklen=64)
    return AESSIV(key)
