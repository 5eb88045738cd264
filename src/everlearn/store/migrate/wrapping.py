"""How formats 1 and 2 removed a message's greeting and signature. These rules could delete other words too.

Stages in those formats hold vectors and hashes of the results, so the results must never change. This file is copied
into the ONNX export of such a learner, so it imports only from the standard library.
"""

import re

_EDGE = 400  # characters at each end of a text that are searched for a greeting or a signature

# A word that may be part of a name, a job title or an address: anything but a common function word.
_NAME = (
    r"(?!(?:i|i'm|im|me|my|we|our|you|your|it|its|is|are|was|am|be|do|does|did|can|will|has|have|not|no|in|to|for|"
    r"but|if|the|a|an|this|that|what|how|why|when|where|who|please)\b)[^\s,!?]+"
)
_HELLO = r"(?:hi|hiya|hello|hey|howdy|greetings|good (?:morning|afternoon|evening|day))\b"
_ADDRESSEE = (
    r"(?:there|team|all|everyone|folks|guys|support|customer|service|care|help ?desk|sir|madam|assistant|again)\b"
)
_BREAK = r"(?:\s*[,.!:;\n–—]|\s+-)[\s,.!:;–—-]*"
_PLEASANTRY = (
    r"(?:i )?hope (?:you|this|all|your|everyone)\b[^,.!?\n]{0,40}\b(?:well|good|great|fine|day|week)(?: today)?"
    r"|(?:i have |just )?(?:a )?quick (?:question|one)(?: for you)?|sorry to (?:bother|trouble) you(?: again)?"
    r"|(?:this is \w+(?: \w+)?(?= from)|my name is \w+(?: \w+)?)(?: from \w+(?: \w+)?)?"
)
_GREETING = re.compile(
    rf"{_HELLO}(?: {_NAME}){{0,4}}?[,!:]? *\n\s*"  # a line of its own
    rf"|{_HELLO}(?:(?:,? {_ADDRESSEE})+| {_NAME}(?: {_ADDRESSEE})*)?{_BREAK}"
    rf"|{_HELLO}(?: {_ADDRESSEE})*+ +(?=\S+ \S)"
    rf"|(?:dear(?: {_NAME}){{1,5}}?|to whom it may concern)\s*[,!:\n]\s*"
    rf"|(?:{_PLEASANTRY})(?:,? but |{_BREAK})",
    re.IGNORECASE,
)
_FAREWELL = (
    r"(?:(?:many )?(?:thanks|thank you|thx)(?: (?:so much|very much|a lot|again|in advance|kindly|(?:and|&) regards"
    r"|for (?:your|the|any) (?:help|time|assistance|support)))*"
    r"|(?:(?:with )?(?:best|kind|kindest|warm|warmest) )?regards|(?:best|warm) wishes|all the best|cheers(?: mate)?"
    r"|(?:yours )?sincerely(?: yours)?|yours (?:truly|faithfully)"
    r"|have a (?:nice|good|great|lovely) (?:day|evening|week|weekend)(?: and [^.!?\n]{0,40})?"
    r"|(?:i )?(?:really )?appreciate (?:it|(?:the|your|any) help)|much appreciated)\b"
)
_SENDER = rf"{_NAME}(?:[\s,]+{_NAME}){{0,15}}"
_SIGNATURE = re.compile(
    rf"(?:(?<=[,.!?;\n–—-])\s*(?:{_FAREWELL}|best(?=,))(?:[\s,.!]+{_SENDER})?"  # after the end of a sentence
    rf"|\s+{_FAREWELL}(?:[,.!\n]|\s[–—-])\s*{_SENDER}"  # or before a name
    rf"|\s+(?:--|[–—])\s*{_NAME}(?:\s+{_NAME}){{0,2}}|\n-- ?\n[^?]*|\n-\s*{_NAME}"
    r"|\s+(?:sent from (?:my )?\w+(?: \w+){0,3}|get outlook for \w+)|\s+cheers mate)[\s,.!]*\Z",
    re.IGNORECASE,
)
# Everything after one of these lines is a signature, a disclaimer or an earlier message.
_END_OF_MAIL = re.compile(
    rf"\n *(?:{_FAREWELL}[,.!]? *\n(?![^?]{{0,400}}\?)|on .{{5,200}} wrote:|-+ ?original message"
    r"|this (?:e-?mail|message)\b.{0,80}\bconfidential)",
    re.IGNORECASE,
)


def unwrap(text: str) -> str:
    """Remove an English greeting and signature, unless that would leave nothing."""
    text = text.strip()
    end = _END_OF_MAIL.search(text)
    if end and len(text[: end.start()].split()) > 2:
        text = text[: end.start()].rstrip()
    for _ in range(4):
        greeting = _GREETING.match(text[:_EDGE])
        if greeting and _has_content(text[greeting.end() :]):
            text = text[greeting.end() :]
        signature = _SIGNATURE.search(text, max(0, len(text) - _EDGE))
        if signature and _has_content(text[: signature.start()]):
            text = text[: signature.start()].rstrip(" \t\n,;-–—")
    return text


def classifier_input(text: str) -> str:
    """Return the text that a classifier encoded and hashed: unwrapped, in lower case and on one line."""
    return " ".join(unwrap(text).lower().split())


def _has_content(text: str) -> bool:
    return any(map(str.isalnum, text))
