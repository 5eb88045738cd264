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
    r"|(?:i have |just )?(?:a )?quick (?:question|one)(?: for you)?|sorry to (?:bother|trouble) you"
    r"|(?:this is \w+(?: \w+)?(?= from)|my name is \w+(?: \w+)?)(?: from \w+(?: \w+)?)?"
)
_GREETING = re.compile(
    rf"{_HELLO}(?: {_NAME}){{0,4}}?[,!:]? *\n\s*"  # a line of its own
    rf"|{_HELLO}(?:(?:,? {_ADDRESSEE})+| {_NAME}(?: {_ADDRESSEE})*)?{_BREAK}"
    rf"|{_HELLO}(?: {_ADDRESSEE})*+ +(?=\S+ \S)"
    rf"|(?:dear(?: {_NAME}){{1,5}}?|to whom it may concern)\s*[,!:\n]\s*"
    rf"|(?:{_PLEASANTRY}){_BREAK}",
    re.IGNORECASE,
)
_FAREWELL = (
    r"(?:(?:many )?(?:thanks|thank you|thx)(?: (?:so much|very much|a lot|again|in advance|kindly|(?:and|&) regards"
    r"|for (?:your|the|any) (?:help|time|assistance|support)))*"
    r"|(?:(?:with )?(?:best|kind|kindest|warm|warmest) )?regards|(?:best|warm) wishes|all the best|cheers"
    r"|(?:yours )?sincerely(?: yours)?|yours (?:truly|faithfully)|have a (?:nice|good|great) day"
    r"|(?:i )?(?:really )?appreciate (?:it|(?:the|your|any) help)|much appreciated)\b"
)
_SENDER = rf"{_NAME}(?:[\s,]+{_NAME}){{0,15}}"
_SIGNATURE = re.compile(
    rf"(?:(?<=[,.!?;\n–—-])\s*(?:{_FAREWELL}|best(?=,))(?:[\s,.!]+{_SENDER})?"  # after the end of a sentence
    rf"|\s+{_FAREWELL}(?:[,.!\n]|\s[–—-])\s*{_SENDER}"  # or before a name
    rf"|\s+(?:--|[–—])\s*{_NAME}(?:\s+{_NAME}){{0,2}}|\n-- ?\n[^?]*|\n-\s*{_NAME}"
    r"|\s+sent from my \w+(?: \w+){0,2})[\s,.!]*\Z",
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
    return replace(example, text=text.lower() if text.isupper() and not capitals else text, history=())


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


def as_taught(example: Example, spec: TaskSpec) -> Example:
    """What the model is shown. A label depends on no wrapping that was the same in all its task's rows."""
    if not spec.labels:
        return example
    return replace(alone(example, capitals=spec.capitals), history=example.history if spec.history else ())
