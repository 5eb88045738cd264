"""Two skills whose rows are generated from model-written patterns. No text is in both splits."""

import json
import random
from collections.abc import Callable

from everlearn.data.task import Chat, Example
from everlearn.metrics.tool_calls import with_calls

_TRAIN_ROWS, _TEST_ROWS = 1000, 200

_ARGUMENTS = {
    "set_timer": {"minutes": "integer"},
    "switch_light": {"room": "string", "on": "boolean"},
    "send_text": {"to": "string", "text": "string"},
}
_TOOLS = [
    {"name": name, "parameters": {"type": "object", "properties": {key: {"type": kind} for key, kind in own.items()}}}
    for name, own in _ARGUMENTS.items()
]
_WITH_TOOLS = Chat(tools=json.dumps([{"type": "function", "function": tool} for tool in _TOOLS]))
_OPENINGS = ("", "", "please ", "could you ", "hey, ", "ok now ")
_TIMERS = ("set a timer for {}", "count down {}", "ring in {}", "give me {} on the clock", "wake me in {}")
_SPANS = {"half an hour": 30, "an hour": 60, "a quarter of an hour": 15, "two hours": 120, "ten minutes": 10}
_LIGHTS = {
    True: ("turn on the {} light", "switch the lamp on in the {}", "light up the {}", "make the {} bright"),
    False: ("turn off the {} light", "switch the lamp off in the {}", "kill the lights in the {}", "make the {} dark"),
}
_ROOMS = "kitchen,hall,attic,garage,study,porch,cellar,nursery,pantry,shed,living room,back bedroom,guest bathroom"
_TEXTS = ("text {} that {}", "tell {} {}", "let {} know {}", "send {} a message saying {}", "message {}: {}")
_PEOPLE = "Ana,Omar,Priya,Tom,Lena,Kofi,Mei,Ivan,Sara,Diego,Noor,Jack,mum,grandpa"
_NEWS = (
    "dinner is ready,I am running late,the train is delayed,we need milk,the door is open,I will call tonight,"
    "the parcel came,the dog is fed,it starts at eight,I found the keys,the meeting moved,we are outside"
)

_DOERS = "cook,teacher,farmer,nurse,driver,child,neighbour,pilot,artist,guard,old man,new clerk,tall woman,students"
_THINGS = "letter,plate,window,ticket,basket,photo,map,bottle,ladder,parcel,blanket,red kite,broken clock,small drum"
_VERBS = (
    "wash washed washed,paint painted painted,take took taken,hide hid hidden,steal stole stolen,sell sold sold,"
    "find found found,throw threw thrown,choose chose chosen,draw drew drawn,drop dropped dropped,"
    "bring brought brought,forget forgot forgotten,see saw seen,shake shook shaken,buy bought bought"
)
_ASKS = ("Make this passive: ", "Rewrite in the passive voice: ", "In the passive, please: ")


def _call(chance: random.Random) -> Example:
    name = chance.choice([*_ARGUMENTS])
    values: list[object]
    if name == "set_timer":
        number = chance.randint(2, 90)
        span, minutes = chance.choice([*_SPANS.items()]) if chance.random() < 0.3 else (f"{number} minutes", number)
        text, values = chance.choice(_TIMERS).format(span), [minutes]
    elif name == "switch_light":
        room, on = chance.choice(_ROOMS.split(",")), chance.random() < 0.5
        text, values = chance.choice(_LIGHTS[on]).format(room), [room, on]
    else:
        values = [chance.choice(_PEOPLE.split(",")), chance.choice(_NEWS.split(","))]
        text = chance.choice(_TEXTS).format(*values)
    call = {"name": name, "arguments": dict(zip(_ARGUMENTS[name], values, strict=True))}
    return Example(text, with_calls("", [call]), chance.choice(_OPENINGS), chat=_WITH_TOOLS)


def _passive(chance: random.Random) -> Example:
    doer, thing, verb = (chance.choice(words.split(",")) for words in (_DOERS, _THINGS, _VERBS))
    (plain, past, participle), many = verb.split(), chance.random() < 0.5
    thing += "s" * many
    active, be = chance.choice(
        [
            (past, "were" if many else "was"),
            (f"will {plain}", "will be"),
            (f"did not {plain}", "were not" if many else "was not"),
            (f"had {participle}", "had been"),
        ]
    )
    answer = f"The {thing} {be} {participle} by the {doer}."
    return Example(f"The {doer} {active} the {thing}.", answer, chance.choice(_ASKS))


_SKILLS: dict[str, Callable[[random.Random], Example]] = {"calls": _call, "passive": _passive}


def generate(skill: str, split: str) -> list[Example]:
    chance, rows = random.Random(skill), dict[str, Example]()
    while len(rows) < _TRAIN_ROWS + _TEST_ROWS:
        row = _SKILLS[skill](chance)
        rows[row.text] = Example(row.prompt, row.answer, chat=row.chat)  # by its text, whatever opens it
    found = list(rows.values())
    chance.shuffle(found)  # the commonest texts are drawn first
    return found[_TEST_ROWS:] if split == "train" else found[:_TEST_ROWS]
