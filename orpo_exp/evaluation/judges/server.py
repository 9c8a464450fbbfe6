"""Asks an OpenAI-compatible server for a reply, and waits out what will pass."""

import os
import re
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import openai

from orpo_exp.config.settings import JudgeSettings
from orpo_exp.console import warn
from orpo_exp.errors import OrpoError, Outage, first_line, outage_seconds

Request = dict[str, Any]
_PASSING = (408, 409, 429, 500, 502, 503, 504, 529)
_MAY_BE_THE_TEXT = (200, 400, 403, 413, 422)  # Such as one that is too long, or is moderated.
_LONGEST_PAUSE = 30


class Refused(Exception):
    """The server won't answer this request, and might answer another."""


class _Passing(Exception):
    def __init__(self, cause: str, wait: float | None = None) -> None:
        super().__init__(cause)
        self.wait = wait


class Server:
    def __init__(self, settings: JudgeSettings, waits_out_outages: bool) -> None:
        self.settings, self.waits_out_outages = settings, waits_out_outages
        self.url = str(settings.url).rstrip("/").removesuffix("/chat/completions")
        self.cancelled = threading.Event()
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not re.fullmatch("[!-~]*", self._key):
            raise OrpoError("OPENAI_API_KEY holds a space or an unusual character. Set it again.")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "unused",
            timeout=settings.timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._refused_options: set[str] = set()
        self._has_answered, self._is_waiting = False, False

    def reply(self, request: Request) -> str:
        """Empty if it was cut off, since it might then end on a verdict that it was quoting."""
        began, failures = time.monotonic(), 0
        while True:
            try:
                text = self._ask(request)
            except _Passing as fault:
                failures += 1
                self._pause(fault, failures, waited=time.monotonic() - began)
            else:
                self._has_answered, self._is_waiting = True, False
                return text

    def error(self, cause: str) -> OrpoError:
        return OrpoError(
            f"The judge at {self.settings.url} {cause}. Check judge.url, judge.model and "
            "OPENAI_API_KEY, raise judge.timeout or judge.retries, or set judge.max_tokens. "
            "Answers and verdicts so far are kept, so run again with the same run_dir."
        )

    def _pause(self, fault: _Passing, failures: int, waited: float) -> None:
        """A server that has never answered may be a wrong address, so it gets only the retries."""
        limit, is_outage = outage_seconds(), self._has_answered and self.waits_out_outages
        if failures > self.settings.retries and not is_outage:
            raise self.error(str(fault))
        seconds = min(2 ** (failures - 1), _LONGEST_PAUSE) if fault.wait is None else fault.wait
        if seconds > max(limit, _LONGEST_PAUSE):
            raise Outage(f"The judge {fault}, and asks for a wait of {seconds:,.0f} s.")
        if waited > limit and failures > self.settings.retries:
            raise Outage(f"For {limit:g} s the judge {fault}. Verdicts so far are kept.")
        if waited + seconds > 5 and not self._is_waiting:
            self._is_waiting = True
            warn(f"the judge {fault}. We wait {seconds:g} s, and go on trying.")
        if self.cancelled.wait(seconds):
            raise Refused("the job has ended")

    def _ask(self, request: Request) -> str:
        options = self._as_accepted(request)
        no_key = {} if self._key else {"Authorization": openai.omit}
        try:
            create = self._client.chat.completions.with_raw_response.create
            response = create(**options, extra_headers=no_key).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APIConnectionError as error:
            cause = first_line(error.__cause__ or error)
            raise _Passing(f"did not answer ({self._without_key(cause)})") from None

        with suppress(ValueError, LookupError, TypeError, AttributeError):
            (choice, *_), status = response.json()["choices"], response.status_code
            if status == 200 and not choice.get("error"):
                is_whole = choice.get("finish_reason") != "length"
                return self._without_key(_text(choice["message"]["content"])) if is_whole else ""

        # Reasoning models take no temperature, and another name for the limit on their reply.
        for option in {"temperature", "max_tokens"} & options.keys():
            names = (option, "max_completion_tokens") if option == "max_tokens" else (option,)
            if response.status_code in (400, 422) and _names_option(response, names):
                self._refused_options.add(option)
                return self._ask(request)
        raise self._fault(response)

    def _as_accepted(self, request: Request) -> Request:
        options = {name: x for name, x in request.items() if name not in self._refused_options}
        if "max_tokens" in request and "max_tokens" not in options:
            options["max_completion_tokens"] = request["max_tokens"]
        return options

    def _fault(self, response: Any) -> Exception:
        status, text = response.status_code, " ".join(self._without_key(response.text).split())
        cause = f"answered with the status {status} ({text[:200]})"
        with suppress(ValueError, LookupError, TypeError):  # A proxy's 200 may hold another status.
            status = int(response.json()["error"]["code"]) if status == 200 else status
        if status in _PASSING and "insufficient_quota" not in text:
            return _Passing(cause, _retry_after(response.headers.get("Retry-After", "")))
        return Refused(cause) if status in _MAY_BE_THE_TEXT else self.error(cause)

    def _without_key(self, text: str) -> str:
        """A server may quote the key back, escaped for JSON, a URL or HTML."""
        spellings = (
            rf"(?:\\*{re.escape(c)}|\\+u00{ord(c):x}|%{ord(c):x}|&#x{ord(c):x};|&#{ord(c)};)"
            for c in self._key
        )
        return re.sub("".join(spellings), "[key]", text, flags=re.IGNORECASE) if self._key else text


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(
            part["text"] for part in content if part.get("type", "text").endswith("text")
        )
    return content or ""


def _names_option(response: Any, names: tuple[str, ...]) -> bool:
    with suppress(ValueError, LookupError, TypeError):
        if parameter := response.json()["error"]["param"]:
            return parameter in names
    return names[-1] in response.text


def _retry_after(header: str) -> float | None:
    """Seconds, or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
        return float(header)
    with suppress(ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds())
    return None
