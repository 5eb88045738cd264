"""Generate the rows of two skills, tool calls and the passive voice, from model-written patterns."""

import json
import random
from collections.abc import Callable

from everlearn.data.task import Chat, Example
from everlearn.metrics.tool_calls import with_calls

_TRAIN_ROWS, _TEST_ROWS = 1000, 200

_TOOL_PARAMETERS = {
    "set_timer": {"minutes": "integer"},
    "switch_light": {"room": "string", "on": "boolean"},
    "send_text": {"to": "string", "text": "string"},
}
_TOOLS = [
    {
        "name": name,
        "parameters": {"type": "object", "properties": {key: {"type": kind} for key, kind in parameters.items()}},
    }
    for name, parameters in _TOOL_PARAMETERS.items()
]
_WITH_TOOLS = Chat(tools=json.dumps([{"type": "function", "function": tool} for tool in _TOOLS]))
_LEAD_INS = ("", "", "please ", "could you ", "hey, ", "ok now ")
_TIMER_PATTERNS = ("set a timer for {}", "count down {}", "ring in {}", "give me {} on the clock", "wake me in {}")
_MINUTES_BY_PHRASE = {
    "half an hour": 30,
    "an hour": 60,
    "a quarter of an hour": 15,
    "two hours": 120,
    "ten minutes": 10,
}
_LIGHT_PATTERNS = {
    True: ("turn on the {} light", "switch the lamp on in the {}", "light up the {}", "make the {} bright"),
    False: ("turn off the {} light", "switch the lamp off in the {}", "kill the lights in the {}", "make the {} dark"),
}
_ROOMS = "kitchen,hall,attic,garage,study,porch,cellar,nursery,pantry,shed,living room,back bedroom,guest bathroom"
_MESSAGE_PATTERNS = ("text {} that {}", "tell {} {}", "let {} know {}", "send {} a message saying {}", "message {}: {}")
_PEOPLE = "Ana,Omar,Priya,Tom,Lena,Kofi,Mei,Ivan,Sara,Diego,Noor,Jack,mum,grandpa"
_MESSAGES = (
    "dinner is ready,I am running late,the train is delayed,we need milk,the door is open,I will call tonight,"
    "the parcel came,the dog is fed,it starts at eight,I found the keys,the meeting moved,we are outside"
)

_SUBJECTS = "cook,teacher,farmer,nurse,driver,child,neighbour,pilot,artist,guard,old man,new clerk,tall woman,students"
_OBJECTS = "letter,plate,window,ticket,basket,photo,map,bottle,ladder,parcel,blanket,red kite,broken clock,small drum"
_VERBS = (
    "wash washed washed,paint painted painted,take took taken,hide hid hidden,steal stole stolen,sell sold sold,"
    "find found found,throw threw thrown,choose chose chosen,draw drew drawn,drop dropped dropped,"
    "bring brought brought,forget forgot forgotten,see saw seen,shake shook shaken,buy bought bought"
)
_PASSIVE_INSTRUCTIONS = ("Make this passive: ", "Rewrite in the passive voice: ", "In the passive, please: ")


def _tool_call_example(rng: random.Random) -> Example:
    name = rng.choice([*_TOOL_PARAMETERS])
    values: list[object]
    if name == "set_timer":
        number = rng.randint(2, 90)
        if rng.random() < 0.3:
            duration, minutes = rng.choice([*_MINUTES_BY_PHRASE.items()])
        else:
            duration, minutes = f"{number} minutes", number
        text, values = rng.choice(_TIMER_PATTERNS).format(duration), [minutes]
    elif name == "switch_light":
        room, on = rng.choice(_ROOMS.split(",")), rng.random() < 0.5
        text, values = rng.choice(_LIGHT_PATTERNS[on]).format(room), [room, on]
    else:
        values = [rng.choice(_PEOPLE.split(",")), rng.choice(_MESSAGES.split(","))]
        text = rng.choice(_MESSAGE_PATTERNS).format(*values)
    call = {"name": name, "arguments": dict(zip(_TOOL_PARAMETERS[name], values, strict=True))}
    return Example(text, with_calls("", [call]), rng.choice(_LEAD_INS), chat=_WITH_TOOLS)


def _passive_example(rng: random.Random) -> Example:
    subject, noun, verb = (rng.choice(words.split(",")) for words in (_SUBJECTS, _OBJECTS, _VERBS))
    infinitive, past, participle = verb.split()
    plural = rng.random() < 0.5
    if plural:
        noun += "s"
    active, auxiliary = rng.choice(
        [
            (past, "were" if plural else "was"),
            (f"will {infinitive}", "will be"),
            (f"did not {infinitive}", "were not" if plural else "was not"),
            (f"had {participle}", "had been"),
        ]
    )
    answer = f"The {noun} {auxiliary} {participle} by the {subject}."
    return Example(f"The {subject} {active} the {noun}.", answer, rng.choice(_PASSIVE_INSTRUCTIONS))


_SKILLS: dict[str, Callable[[random.Random], Example]] = {"calls": _tool_call_example, "passive": _passive_example}


def generate(skill: str, split: str) -> list[Example]:
    """Return the "train" or "test" rows of a skill. They are the same on every call, and the splits share no text."""
    rng = random.Random(skill)
    by_text: dict[str, Example] = {}  # keyed without the prefix, so that two lead-ins do not make one text two rows
    while len(by_text) < _TRAIN_ROWS + _TEST_ROWS:
        example = _SKILLS[skill](rng)
        by_text[example.text] = Example(example.prompt, example.answer, chat=example.chat)
    examples = list(by_text.values())
    rng.shuffle(examples)  # or the test split would get the likeliest texts, which tend to be drawn first
    return examples[_TEST_ROWS:] if split == "train" else examples[:_TEST_ROWS]
