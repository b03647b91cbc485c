"""Tells a chat channel or a pager how a sweep went. The address is a secret, and never appears in a message."""

from __future__ import annotations

import html
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tunefleet.errors import BadInput
from tunefleet.findings import Finding

VARIABLE = "TUNEFLEET_WEBHOOK"
_TIMEOUT_S = 3.0
_ATTEMPTS = 2
_FINDINGS_IN_TEXT = 10
_FINDINGS_IN_JSON = 200
_MAX_LINE_CHARS = 400


def address(given: str | None) -> str | None:
    """The webhook's URL: the one given, or TUNEFLEET_WEBHOOK, or None."""
    url = given or os.environ.get(VARIABLE) or None
    if url is not None and not re.fullmatch(r"https?://[^\s/]+\S*", url):
        raise BadInput("the webhook must be an http:// or https:// address")
    return url


def post(url: str, headline: str, findings: Sequence[Finding], fields: Mapping[str, Any]) -> str | None:
    """Posts a message, and tries again after a network or server error. Returns what went wrong, if anything did."""
    import requests

    lines = [headline, *(str(found)[:_MAX_LINE_CHARS] for found in findings[:_FINDINGS_IN_TEXT])]
    if len(findings) > _FINDINGS_IN_TEXT:
        lines.append(f"and {len(findings) - _FINDINGS_IN_TEXT} more")
    # Escaped as Slack asks, so that a kernel's name can't become a link or a mention.
    body = {"text": html.escape("\n".join(lines), quote=False), **fields}
    body["findings"] = [found.to_json() for found in findings[:_FINDINGS_IN_JSON]]
    problem = None
    for _ in range(_ATTEMPTS):
        try:
            status = requests.post(url, json=body, timeout=_TIMEOUT_S, allow_redirects=False).status_code
        except (requests.RequestException, ValueError) as error:
            problem = f"the webhook was not reached ({type(error).__name__})"
            continue
        problem = None if status < 300 else f"the webhook answered {status}"
        if status < 500:
            break
    return problem
