"""What a user asked, apart from how it was wrapped. Splitting, routing and tasks of labels all read this."""

import re
from dataclasses import replace

from everlearn.data.task import Example, TaskSpec

_EDGE = 400  # characters at each end in which a greeting or a signature is looked for

# A word that may be part of a name, a title or an address: any but those that sentences are made of.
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
# All that follows one of these lines is a signature, a disclaimer or an earlier message.
_END_OF_MAIL = re.compile(
    rf"\n *(?:{_FAREWELL}[,.!]? *\n(?![^?]{{0,400}}\?)|on .{{5,200}} wrote:|-+ ?original message"
    r"|this (?:e-?mail|message)\b.{0,80}\bconfidential)",
    re.IGNORECASE,
)
_REFERS_BACK = re.compile(
    r"^\W*(?:and|but|or|so|also|then|now|ok|okay|yes|no|what about|how about)\b"
    r"|\b(?:it|that|this|those|these|them|they|one|ones|same|again|more|another|other|else|instead|too)\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|\s\|\s")


def unwrapped(text: str) -> str:
    """`text` without an English greeting or signature. One that is nothing else stays whole."""
    text = text.strip()
    if (found := _END_OF_MAIL.search(text)) and len(text[: found.start()].split()) > 2:
        text = text[: found.start()].rstrip()
    for _ in range(4):
        if (found := _GREETING.match(text[:_EDGE])) and _says_something(text[found.end() :]):
            text = text[found.end() :]
        if (found := _SIGNATURE.search(text, max(0, len(text) - _EDGE))) and _says_something(text[: found.start()]):
            text = text[: found.start()].rstrip(" \t\n,;-–—")
    return text


def _says_something(text: str) -> bool:
    return any(map(str.isalnum, text))


def alone(example: Example, *, capitals: bool = False) -> Example:
    """The last message with no wrapping, no earlier turn and, unless `capitals` count, no shouting."""
    text = example.text if example.prefix or example.suffix else unwrapped(example.text)
    shouted = text.isupper() or (text.istitle() and text.count(" ") > 1)
    return replace(example, text=text.lower() if shouted and not capitals else text, history=())


def follows_up(text: str) -> bool:
    """Whether it may lean on the message before it, as "and the second one?" does."""
    text = unwrapped(text)
    words = len(text.split())
    return len(text) <= 80 and (words <= 2 and len(text) <= 12 or words <= 10 and bool(_REFERS_BACK.search(text)))


def messages(example: Example) -> list[Example]:
    """The last message and then, for as long as each may be a follow-up, the user's message before it."""
    found, earlier = [example], [text for role, text in example.history if role == "user"]
    while earlier and follows_up(found[-1].prompt):
        found.append(Example(earlier.pop()))
    return [alone(message) for message in found]


def sentences(example: Example) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(example.prompt) if _says_something(part)]


def opening_sentences(example: Example) -> list[str]:
    """Where the request of a message of several sentences may be: down to its first line that is no mere salute."""
    lines = example.prompt.split("\n")
    first = next((index for index, line in enumerate(lines) if len(line.split()) > 3), len(lines))
    return sentences(Example("\n".join(lines[: first + 1]))) if len(sentences(example)) > 1 else []


def as_taught(example: Example, spec: TaskSpec) -> Example:
    """What the model is shown. A label depends on no wrapping that was the same in all its task's rows."""
    if not spec.labels:
        return example
    return replace(alone(example, capitals=spec.capitals), history=example.history if spec.history else ())
