"""How a completion is split, and where its answer is found."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from posteval.core.rewards.answers import ANSWER_TAGS, marked_answer
from posteval.core.rewards.completions import Completions
from posteval.core.rewards.numeric import final_number
from posteval.core.rewards.parts import REASONING_TAGS, Completion

CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
HARMONY_TOOL = (
    '<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>'
    "<|start|>functions.add to=assistant<|channel|>commentary<|message|>2<|end|>"
)


@pytest.mark.parametrize(
    ("text", "reasoning", "reply", "unfinished"),
    [
        ("Oslo", "", "Oslo", False),
        *((f"{opener}Hm.{closer}Oslo", "Hm.", "Oslo", False) for opener, closer in REASONING_TAGS.items()),
        ("Hm.</think>Oslo", "Hm.", "Oslo", False),
        ("Hm.</think> No. </think>Oslo", "Hm. No.", "Oslo", False),
        ("Hm.</think>Oslo</think>", "Hm.", "Oslo", False),
        ("Hm.</think><answer>Oslo</answer></think> Bye", "Hm.", "<answer>Oslo</answer> Bye", False),
        ("<think>Hm.</thinking>Oslo", "Hm.", "Oslo", False),
        ("<think>Use <reasoning>a</reasoning> b</think>Oslo", "Use a b", "Oslo", False),
        ("<think>I could write <tool_call> here.</think>Oslo", "I could write here.", "Oslo", False),
        ("\n<think>Hm, Bergen or", "Hm, Bergen or", "", True),
        ("<think>Hm.</think>Well.<think>Or", "Hm. Or", "Well.", True),
        ("<s>Oslo</s><pad><pad>", "", "Oslo", False),
        ("Oslo<｜end▁of▁sentence｜>", "", "Oslo", False),
        ("<|im_start|>assistant\nOslo<|im_end|>\n<|im_start|>user\nSure?<|im_end|>", "", "Oslo", False),
        ("<|start_header_id|>assistant<|end_header_id|>\n\nOslo<|eot_id|>", "", "Oslo", False),
        ("a <| b |> c, and x<y", "", "a <| b |> c, and x<y", False),
        (
            f"<|channel|>analysis<|message|>Hm.<|end|>{HARMONY_TOOL}<|start|>assistant<|channel|>final<|message|>Oslo",
            *("Hm.", "Oslo", False),
        ),
        ("<|channel|>analysis<|message|>Hm, Bergen", "Hm, Bergen", "", True),
        ("analysisHm.assistantcommentary to=functions.add json{}assistantfinalOslo", "Hm.", "Oslo", False),
        ("analysisHm, Bergen", "Hm, Bergen", "", True),
        ("analysis of variance", "", "analysis of variance", False),
        (
            f"<think>A</think>{CALL}\nuser\n<tool_response>2</tool_response>\nassistant\n<think>B</think>Oslo",
            "A B",
            "Oslo",
            False,
        ),
        (f"<think>A{CALL}<tool_response></think>2</tool_response>B</think>Oslo", "A B", "Oslo", False),
        (f"{CALL}\nuser\nIt is 2.\nassistant\nOslo", "", "Oslo", False),
        ("Bergen\nuser\nNo.\nassistant\nOslo", "", "Bergen Oslo", False),
        ("Roles:\nuser\nadmin", "", "Roles: user admin", False),
        ('Wait.<tool_call>{"a": 4', "", "Wait.", False),
    ],
)
def test_a_completion_is_split_into_reasoning_and_reply(text, reasoning, reply, unfinished):
    found = Completion(text)
    assert (found.reasoning.split(), found.reply.split(), found.unfinished) == (
        reasoning.split(),
        reply.split(),
        unfinished,
    )


@pytest.mark.parametrize(
    ("text", "number", "rule"),
    [
        (r"\boxed{1} no, \boxed{2} after 3 tries", 2, "boxed"),
        (r"<answer>4</answer> \boxed{5}", 4, "answer_block"),
        (r"<answer>After 2 tries, \boxed{4}</answer>", 4, "answer_block"),
        (r"<answer>3 or \boxed{4}</answer>", None, "answer_block"),
        *((f"{opener}4{closer} in 2 steps", 4, "answer_block") for opener, closer in ANSWER_TAGS.items()),
        ("8 <answer></answer>", None, "answer_block"),
        ("2 steps <answer> 4", 4, "answer_block"),  # the server stopped at the closing tag
        (r"\boxed{5} and \boxed{6", 5, "boxed"),
        (r"\boxed{5}, in \boxed{ } or \boxed{\text{}} or \boxed{...}", 5, "boxed"),
        (r"$\boxed 5$ in 2 steps", 5, "boxed"),
        (r"$\boxed{3}$ or $\boxed{5}$", None, "boxed"),
        (r"\boxed{5}, \boxed{5}", 5, "boxed"),
        (r"3, so \boxed{x}", None, "boxed"),
        (r"\boxed{5} Answer: 6", 5, "boxed"),
        ("#### 5\nThat took 3 steps.", 5, "marker"),
        ("#### 5\n\nQ: And 2 more?\n#### 7", 5, "marker"),
        ("#### <number> 5", 5, "marker"),
        ("#### 3 or 5", None, "marker"),
        ("#### Step 2\nIt makes 5", 5, "last_number"),
        ("#### 2. Add them\nIt makes 5", 5, "last_number"),
        ("#### Conclusion:\nTom is 9. Together they have 5.", 5, "last_number"),
        ("The answer is 3. No wait, the answer is 5. It took 2 tries.", 5, "marker"),
        ("ANSWER: 5\nConfidence: 90", 5, "marker"),
        ("### Final Answer\n\n\\[\n5\n\\]\nin 2 steps", 5, "marker"),
        ("**Final Answer**: Mr. Lee has **5** hens. He had 2.", 5, "marker"),
        ("The final answer is:\n$$5$$\nby rule 2", 5, "marker"),
        ("Answer:\n- 3\n- 5", None, "marker"),
        ("Answer:\n- 5 hens", 5, "marker"),
        ("Answer: - 5", -5, "marker"),
        ("Answer: 3. Or maybe 5.", None, "marker"),
        ("Of 5 hens... Answer: I don't know", None, "marker"),
        ('{"steps": "2+3", "answer": 5, "confidence": 0.9}', 5, "marker"),
        ("{'Answer' : 5, 'steps': 2}", 5, "marker"),
        ('{"answer": 5,000}', 5000, "marker"),
        ('{"answer": [5, 6]}', None, "marker"),
        ("The answer is 5.\nTell me if the answer is 6 in your book.", 5, "marker"),
        ("The answer is an integer. It makes 5.", 5, "last_number"),
        ("答案：5。共2步", 5, "marker"),
        ("It makes 5, so the answer is correct.", 5, "last_number"),
        ("Answer: Tom starts with 3 hens.\nHe buys 2, which makes 5.", 5, "last_number"),
        (f"It may be 3. {CALL}", None, "none"),
        (f"<answer>5</answer>{CALL}", 5, "answer_block"),
        (r"<think>\boxed{5}</think>", None, "none"),
        (r"<think>Final answer: \boxed{5}</think>It makes 6", 6, "last_number"),
        ("<think>So <answer>5</answer>", None, "none"),
        ("no idea", None, "none"),
    ],
)
def test_the_answer_and_the_rule_that_found_it(text, number, rule):
    found = final_number(text)
    assert (found.number and found.number.value, found.rule) == (number, rule)


def test_a_final_answer_that_ends_the_reasoning_stands_only_if_its_retelling_is_cut_off():
    retelling = "First we add the hens to the ducks. " * 8
    declared, guessed = "<think>So.\n**Final Answer**\n\\boxed{5}\n</think>", "<think>Maybe \\boxed{5}</think>"
    texts = [declared + retelling + "Then 2 and", declared + retelling + "It is 6.", guessed + retelling + "Then 2 and"]
    assert [final_number(text).number.value for text in texts] == [5, 6, 2]
    assert Completions(texts).answer.to_list() == ["5", None, None]
    endings = [r"\[ x = \frac{6}{", "It is **6**", "There are 6 birds", r"\[ x = 6 \]<|im_end|>"]
    assert [final_number(declared + retelling + ending).number.value for ending in endings] == [5, 6, 6, 6]


def test_a_prompt_that_opens_the_reasoning_shows_that_it_was_cut_off():
    texts = [
        r"Try \boxed{5}, or",
        r"Try \boxed{5}, or",
        r"Hm.</think>\boxed{5}",
        "<answer>5</answer>",
        r"\boxed{5}<eos>",
    ]
    found = Completions(texts, ["Q", "Q<think>\n", "Q<think>\n", "Q<think>", "Q <think>"])
    assert found.answer.to_list() == ["5", None, "5", "5", None]
    assert found.unfinished.tolist() == [False, True, False, False, True]


@pytest.mark.parametrize(
    ("text", "working"),
    [
        ("There are 3 hens and 2 ducks. That makes 5.", "There are 3 hens and 2 ducks."),
        ("There are 3 hens and 2 ducks, so \\boxed{5}. Bye now.", "There are 3 hens and 2 ducks, so"),
        ("There are 3 hens and 2 ducks\n<answer>5</answer>", "There are 3 hens and 2 ducks"),
        ("有三只鸡和两只鸭。答案是5", "有三只鸡和两只鸭。"),
        ("I am sorry, but I cannot do sums. Ask me more.", None),
        ("The number of birds on the farm is 5.\n", None),
        ("**Final Answer:**\n\\[\n\\boxed{5}\n\\]", None),
        ("<answer>5</answer> I hope that this is of some help. Bye.", None),
        ("<think></think>There are 3 hens and 2 ducks. That makes 5.", None),
    ],
)
def test_reasoning_in_plain_text(text, working):
    found = Completions([text])
    assert found.working.to_list() == [working]
    assert found.features()["has_reasoning"].to_pylist() == [working is not None]


def test_only_the_replys_answers_are_counted():
    texts = [
        "<think><answer>1</answer></think><answer>2</answer><answer>3</answer>",
        r"<think>\boxed{1}</think>\boxed{2}, in \boxed{}",
        "#### 1. Add\n#### Sum\n#### 2.",
        "2",
    ]
    assert Completions(texts).answer_count.tolist() == [2, 1, 1, 0]


PIECES = [
    *("<think>", "</think>", "<answer>", "</answer>", "<reasoning>", "</reasoning>", "<|im_end|>", "<", CALL),
    *("<ANSWER>", "</ANSWER>", "analysis", "assistantfinal", "[PAD]", "\nuser\n", "\nassistant\n", " ", "\n", "Né "),
    *("7", r"\boxed{8}", "#### 9\n"),
]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), st.booleans()), max_size=12))
def test_a_column_is_read_as_each_of_its_rows_is(rows):
    column = Completions([text for text, _ in rows], ["<think>" if opened else "" for _, opened in rows])
    for row, one in enumerate(Completion(*row) for row in rows):
        assert (column.reasoning[row] or "") == one.reasoning.strip()
        assert (column.reply[row].strip(), column.last_turns[row].strip()) == (one.reply.strip(), one.last_turn.strip())
        assert column.marked_answers[row] == one.answer
        for flag in ("tagged", "unfinished", "closes_unopened", "reasons_first"):
            assert getattr(column, flag)[row] == getattr(one, flag), flag


@pytest.mark.parametrize(
    "unit",
    [
        *("1", "1,", ",111", "1 ", "1.", "-", "- ", " ", "\n", "*", "{", "(", "$", "#", "#### ", "Answer:"),
        *("answer is ", r"\boxed{", r"\boxed{1},", r"\frac{", "<answer>", "<think></think>", "</think>", "<|a|>"),
        *("<|start|>", "é", "≈", "<|a|></think>", "<tool_call></tool_call>", "assistantfinal", "'answer':1", "$1"),
    ],
)
def test_a_degenerate_completion_is_read_through(unit):
    """A quadratic pattern would take many minutes on these."""
    filler = unit * 30_000
    assert final_number(f"{filler}\n<answer>42</answer>").number.value == 42
    for text in (filler, f"Answer: {filler}", f"<answer>{unit * (1900 // len(unit))}x 1 y 2</answer>"):
        assert final_number(text).number != (42, False)
    assert marked_answer(rf"{filler} \boxed{{42}}").text.endswith("42")
