"""A grammar in GBNF keeps its sentences, and gains no other."""

import pytest

from tests.support.http_client import COMPLETIONS, Call, answer_text, body_for

SUMS = r"""
# A line may end in a space that could also be its newline.
root ::= (sum "\n")+
sum  ::= term ("+" term)*
term ::= ([0-9]+ | "(" sum ")") gap
gap  ::= [ \n]*
"""
# Each has sentences, and then texts that are none.
GRAMMARS = [
    (SUMS, ["1+(2+3)\n", "1 +2\n4\n"], ["1+\n", "(1\n", "1"]),
    ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
    ('root ::= ("a" | "ab") "bc" root?', ["abc", "abbcabc"], ["ab", "ac"]),
    (r'root ::= "\u00e9\x21" [\U0001F600-\U0001F64F] "好"', ["é!😀好"], ["e!😀好"]),
    (r'root ::= [^\]a-c&&/-]{2, 3} . "\"#"', ['xy\n"#', 'xyz."#'], ['x&."#', 'x-."#', 'xb."#']),
    (
        'start ::= | "x" start\r\nroot ::=\r\n  start-2{2,}\r\nstart-2 ::= start "y"',
        ["yxxy"],
        ["y"],
    ),
    ('root ::= "ab"{2} ( | "c" | ) ""', ["abab", "ababc"], ["abb", "ababcc"]),
    ('root ::= "a"{0} "b" ("c" | ("d")+){0,0}', ["b"], ["ab", "bc", "bd"]),
    ('root ::= "a"+? "b" ("c" | "d"){2}{1,2}?', ["b", "aab", "bcd", "abcddc"], ["a", "bc", "bccc"]),
    ('root ::= "a" [^] [] root?? "b"{0}', ["a", "aa"], ["ab", "ax"]),
]


@pytest.mark.parametrize(("grammar", "sentences", "others"), GRAMMARS, ids=range(len(GRAMMARS)))
def test_only_a_sentence_comes_through_unchanged(serve, grammar, sentences, others):
    model, server = serve()
    for index, text in enumerate(sentences + others, 300):
        model.script([index], text, 2)
        answer = Call(server, COMPLETIONS, body_for(COMPLETIONS, [index], 30, grammar=grammar)).json
        ended = answer["choices"][0]["finish_reason"] == "stop"
        assert (ended and answer_text(COMPLETIONS, answer) == text) == (text in sentences), text


def test_a_faulty_grammar_is_refused_with_its_cause(serve):
    _, server = serve()
    for grammar, cause in (
        ('answer ::= "a"', "the rule 'root' is not defined"),
        ("root ::= word", "the rule 'word' is not defined"),
        ('root ::= a\na ::= "b', "line 2"),
        ("root ::= <think>", "line 1: '<'"),
        (r'root ::= "\q"', r"\q is not an escape"),
        ('root ::= ("a"', "xpect"),
        ("root ::= [^]*", "* has nothing before it to repeat"),
        ('root ::= "a" | +', "+ has nothing before it to repeat"),
    ):
        call = Call(server, COMPLETIONS, body_for(COMPLETIONS, grammar=grammar))
        assert (call.status, call.error["param"]) == (400, "grammar")
        assert cause in call.error["message"]
