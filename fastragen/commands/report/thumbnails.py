"""Small copies of the images that a report shows. The page holds each once, however many episodes have it."""

import base64
import io
from pathlib import Path

from fastragen.data.saved_images import saved_picture
from fastragen.errors import ImageError

_SIDE = 280  # pixels, as wide as a column
_MOST_BYTES = 16 << 20  # of all of a page's


class Thumbnails:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self._numbers: dict[str | None, int] = {}
        self._size = 0

    def add(self, folder: Path, name: str | None) -> int | str:
        """Return the index of a saved image among the `urls`, or else why it is not shown."""
        if name in self._numbers:
            return self._numbers[name]
        if self._size > _MOST_BYTES:
            return f"{name} is left out, to keep the page small."
        try:
            image = saved_picture(name, folder).pixels()
        except ImageError as error:
            return str(error)
        image.thumbnail((_SIDE, _SIDE))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=85)
        self._numbers[name] = len(self.urls)
        self.urls.append(f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}")
        self._size += len(self.urls[-1])
        return self._numbers[name]
