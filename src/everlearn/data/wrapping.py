"""Removes a message's wrapping (HTML, greeting, signature and quoted mail) without losing any of its content.

`unwrap` runs in both training and prediction. It removes only markup and fixed phrases, such as "Best regards".
Learners store hashes of its results, so changing them needs a new `TEXT_RULE`, and they must not depend on the version
of Python or of a library. No fixed rule can tell a name or a footer from a request, so in prediction
`drop_out_of_scope_parts` also asks the model which parts of a message are in its scope.

This file is copied into ONNX exports, so it imports only from the standard library.
"""

import html
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

# HTML. Only known tags are removed. A parser would also delete "<jo@x.com>", and all that follows the "<" in "a<b".
_BLOCK_TAGS = (
    "html|head|body|title|div|p|br|hr|h[1-6]|ul|ol|li|dl|dt|dd|table|thead|tbody|tfoot|tr|td|th|blockquote|pre|center"
    "|section|article|header|footer|main|nav|figure|figcaption|meta|link|!doctype"
)
_INLINE_TAGS = "a|b|i|u|em|strong|span|font|small|big|sub|sup|code|img|wbr|col|colgroup|o:p"
_ATTRIBUTES = r"(?:\s[^<>]*)?/?>"
_ANY_TAG = rf"(?:{_BLOCK_TAGS}|{_INLINE_TAGS}|style)"
_IS_HTML = re.compile(
    rf"\A\s*<{_ANY_TAG}{_ATTRIBUTES}|</{_ANY_TAG}>\s*\Z|</(?:p|a|b|i|u|em|strong|span|font|body)>|<br\s*/?>", re.I
)
_INVISIBLE = re.compile(r"<!--(?:(?!<!--).)*?-->|<(style|script)\b(?:(?!<\1).)*?</\1>", re.I | re.S)
_BLOCK_TAG = re.compile(rf"</?(?:{_BLOCK_TAGS}){_ATTRIBUTES}", re.I)
_INLINE_TAG = re.compile(rf"</?(?:{_INLINE_TAGS}){_ATTRIBUTES}", re.I)
_IMAGE_CAPTION = re.compile(r"""<img\s(?=[^<>]*>)[^<>]*?\balt=("[^"<>]*"|'[^'<>]*')[^<>]*>""", re.I)
_ENTITY = re.compile(r"&(?:[a-z]{2,8}|#\d{1,7}|#x[0-9a-f]{1,6});", re.I)
# The emoji of Unicode 14, which every supported Python can name. A newer one would be named by only some of them.
_EMOJI = re.compile(
    "([\u231a\u231b\u23e9-\u23fa\u2600-\u27bf\u2b50\u2b55\U0001f300-\U0001f6d7\U0001f6dd-\U0001f6ec"
    "\U0001f6f0-\U0001f6fc\U0001f7e0-\U0001f7eb\U0001f7f0\U0001f900-\U0001f9ff\U0001fa70-\U0001fa74"
    "\U0001fa78-\U0001fa7c\U0001fa80-\U0001fa86\U0001fa90-\U0001faac\U0001fab0-\U0001faba\U0001fac0-\U0001fac5"
    "\U0001fad0-\U0001fad9\U0001fae0-\U0001fae7\U0001faf0-\U0001faf6])"
    "[\ufe0f\u200d\U0001f3fb-\U0001f3ff]*"  # variation selector, joiner and skin tones
)

# Fixed phrases: greetings and sign-offs.
_HELLO = (
    r"(?:hi|hiya|hello|hey|howdy|greetings|(?:good )?(?:morning|afternoon|evening)(?= (?:all|team|everyone|folks))"
    r"|good (?:morning|afternoon|evening|day)|dear|to whom it may concern"
    r"|hallo|guten (?:tag|morgen|abend)|sehr geehrter?|bonjour|bonsoir|salut|hola|buen[oa]s (?:días|tardes|noches)"
    r"|estimad[oa]s?|ciao|buongiorno|buonasera|olá|bom dia|boa (?:tarde|noite)|goede(?:morgen|middag|navond)|geachte)\b"
)
_ADDRESSEE = (
    r"(?:there|team|all|everyone|folks|guys|support|customer|service|care|help ?desk|sir|or madam|madam|assistant|again"
    r"|zusammen|damen und herren|à tous|madame|monsieur|a todos|equipo|señores|a tutti|heer|mevrouw)\b"
)
_PLEASANTRY = (
    r"(?:i )?(?:hope|trust) (?:that )?(?:you(?: are|['’]re)?|all is|everything is|your (?:day|week) is"
    r"|this (?:e-?mail |message |note )?finds you)(?: doing| going| keeping| having| had)?"
    r" (?:well|fine|ok|okay|a (?:nice|good|great|lovely) (?:day|week|weekend))(?: today)?"
    r"|(?:i have |just )?(?:a )?quick question(?: for you)?|sorry to (?:bother|trouble) you(?: again)?"
)
_GREETING = rf"(?:{_HELLO}(?:,? {_ADDRESSEE}){{0,4}}|{_PLEASANTRY})"
_SIGN_OFF = (
    r"(?:(?:many )?(?:thanks|thank you|thx)(?: (?:so much|very much|a lot|again|in advance|kindly|(?:and|&) regards"
    r"|for (?:all )?(?:your|the|any) (?:help|time|assistance|support|attention|patience|reply|response)"
    r"|for (?:looking into (?:this|it)|reading|getting back to me))){0,3}"
    r"|(?:(?:with )?(?:best|kind|kindest|warm|warmest) )?regards|(?:best|warm) wishes|all the best|cheers(?: mate)?"
    r"|(?:yours )?(?:sincerely|faithfully|respectfully)(?: yours)?|yours truly|warmly|take care"
    r"|(?:good)?bye(?: for now)?|(?:talk|speak|see you)(?: to you)? soon"
    r"|much appreciated|(?:i )?(?:really )?appreciate (?:it|(?:the|your|any) help)"
    r"|(?:have|enjoy) (?:a (?:nice|good|great|lovely|wonderful)|your) (?:day|evening|week|weekend|one)"
    r"|(?:i )?look(?:ing)? forward to (?:hearing from you|your (?:reply|response))(?: soon)?"
    r"|sent from my (?:iphone|ipad|phone|android)|get outlook for (?:ios|android)"
    r"|(?:mit )?(?:freundlichen?|besten?|viele|liebe) grü(?:ß|ss)en?|(?:vielen dank|danke)(?: im voraus)?"
    r"|(?:bien )?cordialement|merci(?: beaucoup| d['’]avance)?|(?:muchas )?gracias|(?:un )?saludos?(?: cordiales)?"
    r"|atentamente|grazie(?: mille)?|(?:cordiali|distinti) saluti|obrigad[oa]|atenciosamente"
    r"|(?:met )?vriendelijke groet(?:en)?|(?:alvast )?bedankt)\b"
)
_PUNCTUATION = r"[ ,.!:;–—-]"
_PHRASE_LINE = re.compile(rf"(?:(?:{_GREETING}|{_SIGN_OFF}){_PUNCTUATION}*){{1,4}}|best,|--", re.I)
_OPENING = re.compile(rf"(?:{_GREETING}(?: ?[,.!:;]| [–—-]+) +){{1,4}}", re.I)
_CLOSING = re.compile(rf"(?:(?<=[,.!?;]) {_SIGN_OFF}[,.!]*){{1,4}}\Z", re.I)
_MAX_PHRASE_CHARACTERS = 200
_NAME = r"(?-i:(?:[A-Z][a-z]*\.? ){0,2}[A-Z][a-z]+|[A-Z]+)"
_NAMED_GREETING = re.compile(rf"\A({_GREETING}) {_NAME}(?= ?[,!:\n])", re.I)
_NAMED_SIGN_OFF = re.compile(rf"\b({_SIGN_OFF}|best(?=,))[,.!\r\n]\s*{_NAME}\.?\Z", re.I)

# Splitting a message into parts.
_SIGNATURE_START = re.compile(rf" \| | (?={_SIGN_OFF}(?:,|[.!]*\Z))", re.I)
_SENTENCE_END = re.compile(rf"(?<=[.!?。！？]) |{_SIGNATURE_START.pattern}", re.I)
_SALUTATION = re.compile(rf"{_GREETING}((?: [^\s,!:]+){{1,3}}[,!:] |(?: [^\s,!:]+){{1,3}}[,!:]\Z)", re.I)
_LEADING_PHRASES = re.compile(rf"(?:(?:{_GREETING}|{_SIGN_OFF})(?: ?[,.!:;]+ ?|\Z)){{1,4}}", re.I)
_LOOKS_LIKE_MAIL = re.compile(rf"\n|\A{_GREETING}| {_SIGN_OFF},", re.I)
_SOFT_LINE_BREAK = re.compile(r"(?<=[^\n]{60})(?<![.!?:])\n(?=[a-z])")
_QUOTATION_HEADER = re.compile(
    r"on .{5,200} wrote:|am .{5,200} schrieb.{0,80}:|le .{5,200} a écrit ?:|el .{5,200} escribió:"
    r"|-+ ?(?:original|forwarded) message ?-*|begin forwarded message:|from: .{0,200}@.{0,200}",
    re.I,
)
_MAIL_HEADER = re.compile(r"(?:from|to|cc|date|sent): .*", re.I)
_MAX_NAME_WORDS = 4
_HIGH_CONFIDENCE = 0.9
_MAX_PARTS = 40  # a message with more sentences is split into lines, and one with more lines is not split


class Assessment(NamedTuple):
    """A model's verdict on one text."""

    ood_score: float
    """Higher is further out of scope."""
    in_scope: bool
    label: int | None = None
    """The index of the likeliest label, if the model is a classifier."""
    confidence: float = 0.0


Assessor = Callable[[Sequence[str]], Sequence[Assessment]]


def has_content(text: str) -> bool:
    return any(map(str.isalnum, text))


def visible_text(text: str) -> str:
    """Replace HTML by its visible text, and each emoji by its name, since few tokenizers know emoji."""
    if "<" in text and _IS_HTML.search(text):
        rendered = _IMAGE_CAPTION.sub(lambda image: f" {image[1][1:-1]} ", _INVISIBLE.sub("", text))
        rendered = _BLOCK_TAG.sub("\n", _INLINE_TAG.sub("", rendered))
        text = rendered if rendered.strip() else text
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0].lower() if entity[0].isupper() else entity[0]), text)
    return _EMOJI.sub(lambda emoji: f" {unicodedata.name(emoji[1]).lower()} ", text)


def unwrap(text: str) -> str:
    """Return the visible text, without any line or opening or closing clause that is only a greeting or a sign-off.

    If fewer than two words would remain, the phrase is itself the message, so it is kept.
    """
    return _without_phrases(visible_text(text).strip())


def without_names(text: str) -> str:
    """Unwrap, and also drop what looks like a name beside a greeting or a sign-off.

    That is a guess, so the result is only used to find near-duplicates, and is never shown to a model.
    """
    text = _NAMED_GREETING.sub(r"\1", visible_text(text).strip())
    if signature := _NAMED_SIGN_OFF.search(text, max(0, len(text) - _MAX_PHRASE_CHARACTERS)):
        text = f"{text[: signature.start()]}\n{signature[1]},"
    return _without_phrases(text)


def _without_phrases(text: str) -> str:
    rest = "\n".join(line for line in text.split("\n") if not _is_only_phrases(line)).strip()
    if opening := _OPENING.match(rest):
        rest = rest[opening.end() :]
    if closing := _CLOSING.search(rest, max(0, len(rest) - _MAX_PHRASE_CHARACTERS)):
        rest = rest[: closing.start()].rstrip(",;")
    n_words = sum(map(has_content, rest.split()))
    return rest if n_words > 1 else text


def _is_only_phrases(line: str) -> bool:
    return len(line) <= _MAX_PHRASE_CHARACTERS and bool(_PHRASE_LINE.fullmatch(line.strip()))


def normalize_text(text: str) -> str:
    """Lowercase the text and collapse its white space."""
    return " ".join(text.lower().split())


def without_quotation(text: str) -> str:
    """Remove quoted mail: the lines that start with ">", or if there are none, everything from its header on."""
    lines = [line.strip() for line in text.split("\n")]
    has_markers = any(line.startswith(">") for line in lines)
    kept = []
    for line in lines:
        if _QUOTATION_HEADER.fullmatch(line):
            if not has_markers:
                break
        elif not line.startswith(">"):
            kept.append(line)
    return text if len(kept) == len(lines) else "\n".join(kept).strip()


def split_parts(text: str, sentences: bool = True) -> list[str]:
    """Split a message into sentences, or else into lines. Either way, a signature starts a new part.

    Mail headers are dropped. So are greetings and sign-offs that open a part, which a learner with a label for thanks
    would otherwise find in scope.
    """
    lines = [" ".join(line.lstrip("> ").split()) for line in _SOFT_LINE_BREAK.sub(" ", text).split("\n")]
    lines = [line for line in lines if not (_QUOTATION_HEADER.fullmatch(line) or _MAIL_HEADER.fullmatch(line))]
    boundary = _SENTENCE_END if sentences else _SIGNATURE_START
    parts = []
    for piece in (piece for line in lines for piece in boundary.split(line)):
        if phrases := _LEADING_PHRASES.match(piece):
            parts.append(piece[phrases.end() :])
        elif salutation := _SALUTATION.match(piece):  # "Hi Sam, ...", where the name becomes a part
            parts += [salutation[1].strip(), piece[salutation.end() :]]
        else:
            parts.append(piece)
    if len(parts) > _MAX_PARTS:
        parts = lines
    parts = [part for part in parts if has_content(part)]
    return parts if len(parts) <= _MAX_PARTS else [text]


def lacks_only_a_name(shortened: str, whole: str) -> bool:
    """Return whether the dropped words are few enough to be a name, and fewer than the words that remain."""
    n_kept = len(shortened.split())
    n_dropped = len(whole.split()) - n_kept
    return n_dropped <= _MAX_NAME_WORDS and n_dropped < n_kept


def drop_out_of_scope_parts(
    texts: Sequence[str], assess: Assessor, *, one_sentence: bool, quotations: bool
) -> list[str]:
    """Return what a model should read of each unwrapped text. `assess` is never called on the same text twice.

    A text that is out of scope as a whole loses the parts that are out of scope by themselves. Its other parts stay,
    and so does any part that decides the label, so that a harmless first line cannot hide the second.

    `one_sentence` says that the model was trained on single sentences. Then even an email that is in scope loses such
    parts, but only those as short as a name. `quotations` says that it was trained on quoted mail. If it was not,
    quoted mail is dropped wherever the sender's own lines are in scope.
    """
    shortener = _Shortener(assess, one_sentence)
    results = {}
    if not quotations:
        own_lines = {text: rest for text in texts if (rest := without_quotation(text)) not in ("", text)}
        shortened = shortener.shorten(list(own_lines.values()))
        results = {text: shortened[rest] for text, rest in own_lines.items() if shortener.in_scope(shortened[rest])}
    results |= shortener.shorten([text for text in texts if text not in results])
    return [results[text] for text in texts]


class _Shortener:
    """Shortens texts for one model, which it calls in batches and whose assessments it caches."""

    def __init__(self, assess: Assessor, one_sentence: bool) -> None:
        self._assess, self._one_sentence = assess, one_sentence
        self._assessments: dict[str, Assessment] = {}

    def shorten(self, texts: Sequence[str]) -> dict[str, str]:
        """Map each text to its shortened form, or to itself if that is better."""
        self._assess_new(texts)
        parts_by_text = {}
        for text in texts:
            if not self.in_scope(text) or (self._one_sentence and _LOOKS_LIKE_MAIL.search(text)):
                parts = self._split(text)
                if parts and parts != [" ".join(text.split())]:
                    parts_by_text[text] = parts
        self._assess_new(part for parts in parts_by_text.values() for part in parts)
        shortened = {text: self._join_in_scope(text, parts) for text, parts in parts_by_text.items()}
        self._assess_new(shortened.values())
        return {text: self._choose(text, shortened[text]) if text in shortened else text for text in texts}

    def in_scope(self, text: str) -> bool:
        return self._assessments[text].in_scope

    def _ood_score(self, text: str) -> float:
        return self._assessments[text].ood_score

    def _assess_new(self, texts: Iterable[str]) -> None:
        if new_texts := [text for text in dict.fromkeys(texts) if text not in self._assessments]:
            self._assessments.update(zip(new_texts, self._assess(new_texts), strict=True))

    def _split(self, text: str) -> list[str]:
        # A model of longer rows assesses whole lines, or any paragraph would have some sentence in scope by chance.
        return split_parts(text, sentences=self._one_sentence)

    def _join_in_scope(self, whole: str, parts: Sequence[str]) -> str:
        keep_long_parts = self.in_scope(whole)
        if kept := [part for part in parts if self.in_scope(part) or (keep_long_parts and _longer_than_a_name(part))]:
            return "\n".join(kept)
        # With no part in scope the model abstains anyway, and the closest sentence gives its best guess.
        return min(parts, key=self._ood_score) if self._one_sentence else "\n".join(parts)

    def _choose(self, whole: str, shortened: str) -> str:
        if self._dropped_part_decides_label(whole, shortened):
            return whole
        # A name can lower the OOD score a little by chance, and the answer should not depend on it.
        if self._one_sentence and lacks_only_a_name(shortened, whole):
            return shortened
        return min(whole, shortened, key=self._ood_score)

    def _dropped_part_decides_label(self, whole: str, shortened: str) -> bool:
        """Return whether shortening changes the label, and a dropped part confidently has the whole text's label."""
        label = self._assessments[whole].label
        if label == self._assessments[shortened].label:
            return False
        parts = (self._assessments[part] for part in self._split(whole) if _longer_than_a_name(part))
        return any(not part.in_scope and part.label == label and part.confidence >= _HIGH_CONFIDENCE for part in parts)


def _longer_than_a_name(text: str) -> bool:
    return len(text.split()) > _MAX_NAME_WORDS
