import json

import pytest

from everlearn.metrics import structured, tool_calls
from everlearn.metrics.answers import score_breakdown

ANSWER = '{"day": "friday", "people": 2, "extras": ["cot"]}'
CALLS = [{"name": "lamp", "arguments": {"room": "hall", "on": True}}, {"name": "fan", "arguments": {}}]


@pytest.mark.parametrize(
    ("prediction", "parses", "f1"),
    [
        ('{"people":2.0,"extras":["cot"],"day":"friday"}', 100, 100),
        (f"```json\n{ANSWER}\n```", 100, 100),
        ('{"day": "friday", "people": "2", "extras": ["cot"]}', 100, 200 / 3),
        ('{"day": "friday"}', 100, 50),
        ("{}", 100, 0),
        (ANSWER[:-1], 0, 0),
        (f"Sure: {ANSWER}", 0, 0),
        ("[" * 9999, 0, 0),
    ],
    ids=range(8),
)
def test_json(prediction, parses, f1):
    expected = {"parses": parses, "field_f1": f1, "exact": 100 * (f1 == 100)}
    assert score_breakdown("json", [prediction], [ANSWER]) == pytest.approx(expected)


def test_true_is_not_one():
    assert not structured.same_json('{"a": 1}', '{"a": true}') and structured.same_json("{}", "{ }")


@pytest.mark.parametrize(
    ("prediction", "name", "exact"),
    [
        (tool_calls.with_calls("One moment.", CALLS[::-1]), 100, 100),
        (
            json.dumps(
                [{"name": "fan", "parameters": {}}, CALLS[0] | {"arguments": json.dumps(CALLS[0]["arguments"])}]
            ),
            100,
            100,
        ),
        (
            "<function=lamp><parameter=room>\nhall\n</parameter>"
            "<parameter=on>true</parameter></function><function=fan></function>",
            100,
            100,
        ),
        (tool_calls.with_calls("", [CALLS[0] | {"arguments": {"room": "attic", "on": True}}, CALLS[1]]), 100, 0),
        (tool_calls.with_calls("", CALLS[:1]), 0, 0),
        ("Done.", 0, 0),
    ],
    ids=range(6),
)
def test_tool_call(prediction, name, exact):
    assert score_breakdown("tool_call", [prediction], [tool_calls.with_calls("", CALLS)]) == {
        "name": name,
        "exact": exact,
    }


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "10001", "10001"),
        ({"type": "string"}, "true", "true"),
        ({"type": "string"}, '{"name": "f", "arguments": {}}', '{"name": "f", "arguments": {}}'),
        ({"type": "string"}, "  indented", "  indented"),
        ({"type": "integer"}, "10001", 10001),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', False]", ["a", False]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"$ref": "#/$defs/Floor"}, "2", "2"),
        ({"$ref": "#/properties/x"}, "2", 2),
    ],
)
def test_an_argument_in_xml_has_the_type_of_its_schema(schema, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    parameters = {"properties": {"x": schema}, "$defs": {"Floor": {"enum": ["1", "2"]}}}
    call = {"name": "f", "arguments": {"x": value}}
    assert json.dumps(tool_calls.calls_in(text, {"f": parameters})) == json.dumps([call])
    assert tool_calls.same_calls(text, tool_calls.with_calls("", [call]))
    assert not tool_calls.same_calls(text, tool_calls.with_calls("", [call | {"arguments": {"x": "other"}}]))


def test_where_no_call_is_wanted_any_words_are_right():
    replies = ["I cannot.", "", tool_calls.with_calls("", CALLS), "<tool_call>\n{"]
    assert [tool_calls.same_calls(reply, "No.") for reply in replies] == [True, False, False, False]
