"""A learner's `private/` folder: everything that could identify a row, and the secret that protects the rest."""

import base64
import functools
import hashlib
import hmac
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from everlearn.errors import InputError
from everlearn.store import files

KEY_VARIABLE = "EVERLEARN_KEY"
_CHUNK = 1 << 26  # bytes encrypted at once, since the cipher takes under 2 GB
_TAG = 16  # bytes that AES-SIV adds to each chunk


class PrivateFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._key_file = path, path / "key.json"

    def create(self) -> None:
        """Make the folder with a new secret, unless it exists. If EVERLEARN_KEY is set, it is encrypted."""
        if self._key_file.exists():
            return
        secret, salt, passphrase = secrets.token_bytes(96), None, os.environ.get(KEY_VARIABLE)
        if passphrase is not None:
            check_passphrase()
            salt = secrets.token_hex(16)
            secret = _passphrase_cipher(passphrase, salt).encrypt(secret, None)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._write_bytes(self._key_file, json.dumps({"salt": salt, "secret": secret.hex()}).encode())

    def restrict(self) -> None:
        """Archives and version control do not keep a folder's mode, so each writer sets it again."""
        with suppress(FileNotFoundError, PermissionError):  # some shared disks have no modes
            self.path.chmod(0o700)

    def state(self) -> str:
        """`absent`, `unreadable` (by this user), `unencrypted` or `encrypted`."""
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
        """Whether this process can read its content."""
        try:
            self.check_open()
        except InputError:
            return False
        return True

    def check_open(self) -> None:
        self._secret()

    def _secret(self) -> bytes:
        """64 bytes for the cipher, then 32 for keyed hashes."""
        try:
            record = json.loads(self._key_file.read_bytes())
            secret, salt = bytes.fromhex(record["secret"]), record["salt"]
        except FileNotFoundError:
            raise InputError(
                f"{self.path.parent} has no private/ folder, so it can answer but cannot be changed. "
                "Run this command on the learner that it was copied from, or put private/ back."
            ) from None
        except PermissionError:
            raise InputError(f"Only its owner can read {self.path}. Run this command as that user.") from None
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{self._key_file} is damaged. Restore it from a copy.") from None
        if not salt:
            return secret
        if not (passphrase := os.environ.get(KEY_VARIABLE)):
            raise InputError(f"{self.path} is encrypted. Set {KEY_VARIABLE} to the key that it was created with.")
        try:
            return _passphrase_cipher(passphrase, salt).decrypt(secret, None)
        except InvalidTag:
            raise InputError(f"{KEY_VARIABLE} is not the key of {self.path}. Set it to the right one.") from None

    def keyed_hash(self, content: bytes | str) -> str:
        """A hash that cannot be used to check a guess without this folder's secret."""
        data = content.encode() if isinstance(content, str) else content
        return hmac.digest(self._secret()[64:], data, "sha256").hex()

    def checksum(self, name_hash: str) -> str:
        """Return one byte of a keyed hash. It tells a repeated `forget` from a typo, but cannot confirm a name."""
        return self.keyed_hash(name_hash)[:2]

    def seal(self, value: Any) -> str:
        """Encrypt a small JSON value for a record that is stored outside this folder."""
        return base64.b64encode(AESSIV(self._secret()[:64]).encrypt(json.dumps(value).encode(), None)).decode()

    def unseal(self, text: str) -> Any:
        """The value that was sealed, or None if this process does not have the secret."""
        try:
            return json.loads(AESSIV(self._secret()[:64]).decrypt(base64.b64decode(text), None))
        except (InputError, InvalidTag, ValueError):
            return None

    def write(self, path: Path, content: bytes) -> None:
        if self.state() == "encrypted":
            cipher, view = AESSIV(self._secret()[:64]), memoryview(content)
            starts = range(0, len(view), _CHUNK)
            content = b"".join(cipher.encrypt(view[start : start + _CHUNK], None) for start in starts)
        self._write_bytes(path, content)

    def read(self, path: Path) -> bytes:
        """Callers check the content against a hash, which also detects chunks that are missing or out of order."""
        secret = self._secret()
        try:
            content = path.read_bytes()
            if self.state() != "encrypted":
                return content
            cipher, view, size = AESSIV(secret[:64]), memoryview(content), _CHUNK + _TAG
            return b"".join(cipher.decrypt(view[start : start + size], None) for start in range(0, len(view), size))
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
    """A CI secret that is missing becomes an empty variable, which must not pass for a wish not to encrypt."""
    if os.environ.get(KEY_VARIABLE) == "":
        raise InputError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to leave private/ unencrypted.")


@functools.lru_cache(maxsize=8)
def _passphrase_cipher(passphrase: str, salt: str) -> AESSIV:
    key = hashlib.scrypt(os.fsencode(passphrase), salt=salt.encode(), n=2**17, r=8, p=1, maxmem=2**28, dklen=64)
    return AESSIV(key)
