"""Converts a stream of requests to UTF-8 as its bytes arrive."""

import codecs
from io import BufferedIOBase

from genrec_deploy.core.errors import InputError
from genrec_deploy.data.io.documents import validate_encoding


class Utf8Stream(BufferedIOBase):
    """The text of `stream`, in UTF-8. Unlike `codecs.EncodedFile`, it never waits for a pipe to fill a block."""

    def __init__(self, stream: BufferedIOBase, name: str, encoding: str) -> None:
        """`name` identifies the stream in error messages. Raise InputError unless `encoding` is a text encoding."""
        self._stream = stream
        self._name = name
        self._encoding = encoding
        self._decoder = codecs.getincrementaldecoder(validate_encoding(encoding))()

    def read1(self, size: int = -1, /) -> bytes:
        """Return the UTF-8 form of about `size` input bytes. The result is empty only at the end of the stream."""
        while True:
            block = self._stream.read1(size)
            try:
                converted = self._decoder.decode(block, final=not block).encode()
            except UnicodeError:
                raise InputError(
                    f"{self._name} is not {self._encoding} text. Pass its actual encoding as --encoding."
                ) from None
            if converted or not block:
                return converted
