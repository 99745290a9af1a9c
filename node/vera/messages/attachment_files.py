"""Checks the files that a post attaches, and copies them into the node's directory as blobs."""

import io
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, NamedTuple

from vera import limits
from vera.errors import InputError, Refused
from vera.sync.credential_check import build_credential_error, check_public_value, is_check_enabled
from vera.system import files
from vera.system.hashing import BackgroundConsumer, BackgroundHasher
from vera.text.escaping import quote_untrusted
from vera.wire import secret_stream
from vera.wire.attachment import Attachment, Blob, is_valid_name
from vera.wire.strict_json import validate_json
lazy from vera.text.leak_scanner import LeakScanner

# A path, or a name with the content as bytes or as a binary file.
type AttachmentSource = str | os.PathLike[str] | tuple[str, bytes | IO[bytes]]

# `identity.json` and `read-key.json` are recognized by content, so a copy is refused too.
_KEY_FILE_PATTERN = re.compile(rb'"privateKey"\s*:\s*"[\w-]{43}"|"kdf"\s*:\s*"argon2id13"')
_MAX_KEY_FILE_BYTES = 4 * limits.KIB
# Without O_NONBLOCK, opening a named pipe would block before its type can be checked.
_OPEN_FLAGS = getattr(os, "O_NONBLOCK", 0)


class OpenSource(NamedTuple):
    name: str
    head: bytes  # The beginning of the content, which has been read from `file`.
    file: IO[bytes]


@contextmanager
def open_sources(sources: Sequence[AttachmentSource]) -> Iterator[list[OpenSource]]:
    """Open and check every one of `sources`, so that a refusal precedes any copying."""
    if isinstance(sources, str | bytes | os.PathLike):
        raise InputError("`attachments` is a list of files, not one file")
    if len(sources) > limits.MAX_ATTACHMENTS:
        raise InputError(
            f"a message has at most {limits.MAX_ATTACHMENTS} attachments, not {len(sources):,}",
            "attach an archive",
        )
    with ExitStack() as stack:
        yield [_open_source(source, stack) for source in sources]


def stage_source(
    source: OpenSource, directory: Path, own_secret: str, *, encrypt: bool
) -> Attachment:
    """Write the blob of `source` to `directory` under its digest, and sync it.

    Unless `encrypt`, it raises `Refused` for a credential or `own_secret` in the name or content.
    """
    content_key = os.urandom(secret_stream.KEY_BYTES) if encrypt else None
    head = io.BytesIO(source.head)
    path = directory / "incomplete"
    with BackgroundHasher() as content_hasher, BackgroundHasher() as blob_hasher:

        def read_content(byte_count: int) -> bytes:
            chunk = head.read(byte_count)
            chunk += _read_fully(source.file, byte_count - len(chunk))
            _check_size(source.name, content_hasher.byte_count + len(chunk), is_exact=False)
            return content_hasher.add_chunk(chunk)

        chunks: Iterator[bytes] = iter(partial(read_content, limits.MIB), b"")
        if content_key is not None:
            chunks = map(
                blob_hasher.add_chunk, secret_stream.encrypt_stream(read_content, content_key)
            )
        elif is_check_enabled():
            chunks = _check_credentials(source.name, chunks, own_secret)
        with open(path, "xb", opener=files.open_owner_only) as output:
            with BackgroundConsumer(partial(files.write_with_writeback, output)) as writer:
                for chunk in chunks:
                    writer.add_chunk(chunk)
            files.sync_file(output.fileno())
        content = Blob(content_hasher.get_digest(), content_hasher.byte_count)
        blob = Blob(blob_hasher.get_digest(), blob_hasher.byte_count) if encrypt else content
    path.replace(directory / blob.digest)
    return Attachment(content.digest, content.size, source.name, blob, content_key)


def _check_credentials(name: str, chunks: Iterator[bytes], own_secret: str) -> Iterator[bytes]:
    """Yield `chunks`. Raise `Refused` if they or `name` contain a credential."""
    check_public_value("an attachment's name", name, own_secret)
    scanner = LeakScanner(own_secret)
    for chunk in chain(chunks, [b""]):
        if leak := scanner.scan_chunk(chunk, is_last=not chunk):
            raise build_credential_error(f"the attachment {quote_untrusted(name)}", *leak)
        if chunk:
            yield chunk


def _open_source(source: AttachmentSource, stack: ExitStack) -> OpenSource:
    file: IO[bytes]
    match source:
        case str() | os.PathLike():
            path = Path(source)
            name = os.fsencode(path.name).decode(errors="replace")
            file = stack.enter_context(_open_regular_file(path))
            _check_size(name, os.fstat(file.fileno()).st_size, is_exact=True)
        case (str(name), bytes(content)):
            file = io.BytesIO(content)
        case (str(name), stream) if hasattr(stream, "read") and stream.read(0) == b"":
            file = stream
        case _:
            raise InputError("an attachment is a path, or a name with bytes or a binary file")
    if not is_valid_name(validate_json(name, "an attachment's name")):
        raise InputError(
            f"an attachment's name must have 1 to {limits.MAX_ATTACHMENT_NAME_BYTES} bytes, "
            f"not {len(name.encode()):,}"
        )
    head = _read_fully(file, _MAX_KEY_FILE_BYTES + 1)
    if len(head) <= _MAX_KEY_FILE_BYTES and _KEY_FILE_PATTERN.search(head):
        raise Refused(f"{quote_untrusted(name)} contains a node's private key", kind="key_file")
    return OpenSource(name, head, file)


def _open_regular_file(path: Path) -> IO[bytes]:
    label = quote_untrusted(str(path))
    try:
        file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | _OPEN_FLAGS))  # noqa: SIM115
    except IsADirectoryError:
        raise InputError(f"cannot attach {label}: it is a directory", "attach an archive") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot attach {label}: {cause}") from None
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise InputError(f"cannot attach {label}: it is not a regular file", "save it to one first")
    return file


def _read_fully(file: IO[bytes], byte_count: int) -> bytes:
    """Read `byte_count` bytes, or fewer only at the end. An unbuffered file may return less."""
    chunks = []
    while byte_count > 0 and (chunk := file.read(byte_count)):
        chunks.append(chunk)
        byte_count -= len(chunk)
    return b"".join(chunks)


def _check_size(name: str, size: int, *, is_exact: bool) -> None:
    if size > limits.MAX_ATTACHMENT_BYTES:
        size_text = f"{size:,} bytes" if is_exact else "too large"
        raise InputError(
            f"{quote_untrusted(name)} is {size_text}, and the limit for an attachment is "
            f"{limits.MAX_ATTACHMENT_BYTES:,} bytes ({limits.MAX_ATTACHMENT_BYTES // limits.MIB} "
            "MiB)",
            "compress it or split it",
            kind="attachment_too_large",
        )
