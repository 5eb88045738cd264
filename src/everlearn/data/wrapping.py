"""Reading a message through its HTML, greeting, signature and quoted mail, without losing what it says.

`unwrap` is the same in training and prediction, and removes only markup and fixed formulas. Learners hold hashes
of its results, so a change to it needs a new `TaskSpec.text_rule`. No rule can tell a name or a footer from a request,
so at prediction `drop_out_of_scope_parts` asks the model which parts of a message are in its scope.

An ONNX export holds a copy of this file, so it imports only from the standard library.
"""

import html
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
_EMOJI = re.compile(
    "([\u231a\u231b\u23e9-\u23fa\u2600-\u27bf\u2b50\u2b55\U0001f300-\U0001faff])"
    "[\ufe0f\u200d\U0001f3fb-\U0001f3ff]*"  # presentation, joiner and skin tone
)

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
_PAUSE = r"[ ,.!:;–—-]"
_FORMULA_LINE = re.compile(rf"(?:(?:{_GREETING}|{_SIGN_OFF}){_PAUSE}*){{1,4}}|best,|--", re.I)
_OPENING = re.compile(rf"(?:{_GREETING}(?: ?[,.!:;]| [–—-]+) +){{1,4}}", re.I)
_CLOSING = re.compile(rf"(?:(?<=[,.!?;]) {_SIGN_OFF}[,.!]*){{1,4}}\Z", re.I)
_LONGEST_FORMULA = 200  # characters
_NAME = r"(?-i:(?:[A-Z][a-z]*\.? ){0,2}[A-Z][a-z]+|[A-Z]+)"
_NAMED_GREETING = re.compile(rf"\A({_GREETING}) {_NAME}(?= ?[,!:\n])", re.I)
_NAMED_SIGN_OFF = re.compile(rf"\b({_SIGN_OFF}|best(?=,))[,.!\r\n]\s*{_NAME}\.?\Z", re.I)

_SIGNATURE_START = re.compile(rf" \| | (?={_SIGN_OFF}(?:,|[.!]*\Z))", re.I)
_SENTENCE_END = re.compile(rf"(?<=[.!?。！？]) |{_SIGNATURE_START.pattern}", re.I)
_SALUTATION = re.compile(rf"{_GREETING}((?: [^\s,!:]+){{1,3}}[,!:] |(?: [^\s,!:]+){{1,3}}[,!:]\Z)", re.I)
_LEADING_FORMULA = re.compile(rf"(?:(?:{_GREETING}|{_SIGN_OFF})(?: ?[,.!:;]+ ?|\Z)){{1,4}}", re.I)
_LIKE_MAIL = re.compile(rf"\n|\A{_GREETING}| {_SIGN_OFF},", re.I)
_WRAPPED_LINE = re.compile(r"(?<=[^\n]{60})(?<![.!?:])\n(?=[a-z])")
_QUOTATION_HEADER = re.compile(
    r"on .{5,200} wrote:|am .{5,200} schrieb.{0,80}:|le .{5,200} a écrit ?:|el .{5,200} escribió:"
    r"|-+ ?(?:original|forwarded) message ?-*|begin forwarded message:|from: .{0,200}@.{0,200}",
    re.I,
)
_MAIL_HEADER = re.compile(r"(?:from|to|cc|date|sent): .*", re.I)
_LONGEST_NAME = 4  # words
_SURE = 0.9  # confidence
_MOST_PARTS = 40  # a message with more is read in its lines, or else whole


class Assessment(NamedTuple):
    """How well a text fits what a model has learned."""

    ood_score: float
    in_scope: bool
    label: int | None = None
    """The index of its likeliest label, where the judge can tell."""
    confidence: float = 0.0


Assessor = Callable[[Sequence[str]], Sequence[Assessment]]


def has_content(text: str) -> bool:
    return any(map(str.isalnum, text))


def visible_text(text: str) -> str:
    """What a person would see: HTML as its text, and each emoji as its name, since few tokenizers know emoji."""
    if "<" in text and _IS_HTML.search(text):
        rendered = _IMAGE_CAPTION.sub(lambda image: f" {image[1][1:-1]} ", _INVISIBLE.sub("", text))
        rendered = _BLOCK_TAG.sub("\n", _INLINE_TAG.sub("", rendered))
        text = rendered if rendered.strip() else text
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0].lower() if entity[0].isupper() else entity[0]), text)
    return _EMOJI.sub(lambda emoji: f" {unicodedata.name(emoji[1], emoji[1]).lower()} ", text)


def unwrap(text: str) -> str:
    """The visible text, without the lines and the opening and closing clauses that are only a greeting or a sign-off.

    If that would leave fewer than two words, the formula is the message, and it stays.
    """
    return _without_formulas(visible_text(text).strip())


def _without_formulas(text: str) -> str:
    rest = "\n".join(line for line in text.split("\n") if not _is_formula(line)).strip()
    if opening := _OPENING.match(rest):
        rest = rest[opening.end() :]
    if closing := _CLOSING.search(rest, max(0, len(rest) - _LONGEST_FORMULA)):
        rest = rest[: closing.start()].rstrip(",;")
    return rest if sum(map(has_content, rest.split())) > 1 else text


def _is_formula(line: str) -> bool:
    return len(line) <= _LONGEST_FORMULA and bool(_FORMULA_LINE.fullmatch(line.strip()))


def without_names(text: str) -> str:
    """`unwrap`, and also without what looks like a name beside a formula. That is a guess, so no model reads it."""
    text = _NAMED_GREETING.sub(r"\1", visible_text(text).strip())
    if signature := _NAMED_SIGN_OFF.search(text, max(0, len(text) - _LONGEST_FORMULA)):
        text = f"{text[: signature.start()]}\n{signature[1]},"
    return _without_formulas(text)


def normalize_text(text: str) -> str:
    """In lower case and on one line."""
    return " ".join(text.lower().split())


def without_quotation(text: str) -> str:
    """The lines that the sender wrote. After a quotation's header that is none, unless ">" marks the quoted lines."""
    lines = [line.strip() for line in text.split("\n")]
    marked = any(line.startswith(">") for line in lines)
    written = []
    for line in lines:
        if _QUOTATION_HEADER.fullmatch(line):
            if not marked:
                break
        elif not line.startswith(">"):
            written.append(line)
    return text if len(written) == len(lines) else "\n".join(written).strip()


def split_parts(text: str, sentences: bool = True) -> list[str]:
    """Its lines, or their `sentences`. Formulas are split off, since a learner may have a label for thanks."""
    lines = [" ".join(line.lstrip("> ").split()) for line in _WRAPPED_LINE.sub(" ", text).split("\n")]
    lines = [line for line in lines if not (_QUOTATION_HEADER.fullmatch(line) or _MAIL_HEADER.fullmatch(line))]
    parts, boundary = [], _SENTENCE_END if sentences else _SIGNATURE_START
    for sentence in (sentence for line in lines for sentence in boundary.split(line)):
        if formula := _LEADING_FORMULA.match(sentence):
            parts.append(sentence[formula.end() :])
        elif salutation := _SALUTATION.match(sentence):
            parts += [salutation[1].strip(), sentence[salutation.end() :]]
        else:
            parts.append(sentence)
    parts = [*filter(has_content, parts if len(parts) <= _MOST_PARTS else lines)]
    return parts if len(parts) <= _MOST_PARTS else [text]


def lacks_only_a_name(shortened: str, whole: str) -> bool:
    """Whether no more words are left out than a name has, and fewer than are kept."""
    kept = len(shortened.split())
    return len(whole.split()) - kept <= min(_LONGEST_NAME, kept - 1)


def drop_out_of_scope_parts(
    texts: Sequence[str], judge: Assessor, *, one_sentence: bool, quotations: bool
) -> list[str]:
    """What a model should read of each `unwrap` text. `judge` is given no text twice.

    A text that is out of scope as a whole is read without its parts that are out of scope by themselves. All its other
    parts stay, and so does any that decides the label, so a harmless line cannot hide the next one.

    For a model whose rows were `one_sentence`, a mail that is
    in scope loses such parts too, but only those as short as a name. Unless the model's rows had `quotations`, quoted
    mail is left out wherever the sender's own lines are in scope.
    """
    fits: dict[str, Assessment] = {}

    def assess(candidates: Iterable[str]) -> None:
        if new := [text for text in dict.fromkeys(candidates) if text not in fits]:
            fits.update(zip(new, judge(new), strict=True))

    def ood_score(text: str) -> float:
        return fits[text].ood_score

    def in_scope_parts(whole: str, parts: Sequence[str]) -> str:
        most_words = _LONGEST_NAME if fits[whole].in_scope else math.inf
        kept = "\n".join(part for part in parts if fits[part].in_scope or len(part.split()) > most_words)
        # With none in scope the model abstains either way, and its best guess is from the likeliest sentence.
        return kept or (min(parts, key=ood_score) if one_sentence else "\n".join(parts))

    def bears_on_the_answer(whole: str, shortened: str) -> bool:
        """Whether a left-out part, longer than a name, is surely of another label and turns the whole text to it."""
        if shortened == whole or (label := fits[whole].label) == fits[shortened].label:
            return False
        longer = (
            fits[part] for part in split_parts(whole, sentences=one_sentence) if len(part.split()) > _LONGEST_NAME
        )
        return any(not fit.in_scope and fit.label == label and fit.confidence >= _SURE for fit in longer)

    def better(whole: str, shortened: str) -> str:
        if bears_on_the_answer(whole, shortened):
            return whole
        # A name can make a text a little more familiar by chance, and the answer should not depend on it.
        if one_sentence and lacks_only_a_name(shortened, whole):
            return shortened
        return min(whole, shortened, key=ood_score)

    def read(wholes: Sequence[str]) -> dict[str, str]:
        assess(wholes)
        doubtful = [text for text in wholes if not fits[text].in_scope or (one_sentence and _LIKE_MAIL.search(text))]
        # A model of longer rows judges whole lines, or any paragraph would have some sentence in scope by chance.
        parts = {text: split_parts(text, sentences=one_sentence) for text in doubtful}
        parts = {text: some for text, some in parts.items() if some and some != [" ".join(text.split())]}
        assess(part for some in parts.values() for part in some)
        shortened = {text: in_scope_parts(text, some) for text, some in parts.items()}
        assess(shortened.values())
        return {text: better(text, shortened.get(text, text)) for text in wholes}

    unquoted = (
        {} if quotations else {text: rest for text in texts if (rest := without_quotation(text)) not in ("", text)}
    )
    replies = read(list(unquoted.values()))
    readings = {text: replies[rest] for text, rest in unquoted.items() if fits[replies[rest]].in_scope}
    readings |= read([text for text in texts if text not in readings])
    return [readings[text] for text in texts]
