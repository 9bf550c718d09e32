"""Reading what this process and its children print, which the slot redirects to a file."""

import codecs
import os

from rungway.common import size_limits
from rungway.trainers.process.environment import Redactor

_MOST_AT_ONCE = size_limits.OUTPUT_BYTES // 2
_LARGEST_FILE = 16 * size_limits.MIB


class Output:
    """Reads new output from the file.

    Unlike a pipe, a file never blocks a writer that holds the GIL.
    """

    def __init__(self, descriptor: int, redact: Redactor) -> None:
        self._descriptor = descriptor
        self._redact = redact
        self._offset = 0
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def take(self, final: bool) -> str:
        size = os.fstat(self._descriptor).st_size
        if size < self._offset:  # A child opened /dev/stdout afresh.
            self._offset = 0
        start = max(self._offset, size - _MOST_AT_ONCE)
        text = self._held + ("\n[output was dropped here]\n" if start > self._offset else "")
        text += self._decoder.decode(os.pread(self._descriptor, size - start, start), final)
        self._offset, self._held = size, ""
        if size > _LARGEST_FILE or (final and size):
            os.ftruncate(self._descriptor, 0)
            self._offset = 0
        text = self._redact(text)
        if self._redact.secrets and not final:
            # A secret may be only partly written, so the unfinished line waits.
            longest = len(self._redact.secrets[0][0])
            cut = max(text.rfind("\n") + 1, len(text) - longest)
            text, self._held = text[:cut], text[cut:]
        return text
