"""What the model is shown of an MCP tool's result."""

import json
from typing import Any

from fastragen.data.images.pictures import picture_of
from fastragen.data.messages import joined


def result_text(blocks: list[dict[str, Any]], structured: Any) -> str:
    """Return the content, which is the part meant for a model, or if there is none the structured content."""
    if blocks or structured is None:
        return joined(map(block_text, blocks), "\n")
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}  # as servers send a list or a None
    return json.dumps(structured["result"] if is_wrapped else structured, ensure_ascii=False)


def block_text(block: dict[str, Any]) -> str:
    if block.get("type") == "image":
        return joined([picture_of(f"data:;base64,{block['data']}", "an image in a tool's result")])
    fields = block.get("resource", block)
    if fields.get("text") is not None:
        return fields["text"]
    # A link, or a sound or a file whose bytes would tell the model nothing.
    described = {key: value for key, value in fields.items() if key not in ("data", "blob") and value is not None}
    return json.dumps(described, ensure_ascii=False)
