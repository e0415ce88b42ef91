import json
import urllib.request
import zlib


def add(a: int) -> int:
    """Add one.

    Args:
        a: A number
    """
    return a + 1


def by_position(completions, api_key=None, **columns):
    """Varies in a group, whatever the model says."""
    return [position % 2 for position in range(len(completions))]


def agent(row, endpoint):
    def ask(text):
        body = json.dumps({"model": endpoint.model, "messages": [{"role": "user", "content": text}]})
        headers = {"Authorization": f"Bearer {endpoint.api_key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"{endpoint.base_url}/chat/completions", body.encode(), headers)
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    return zlib.crc32((ask(row["question"]) + ask("Why?")).encode()) % 100 / 100
