"""The graders, called on a table of rows."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import public_data, summarise, table_of, value_of, write_jsonl
from posteval.core.rewards.built_in import SCORERS
from posteval.core.rewards.options import BUILT_IN
from posteval.core.rewards.parts import REASONING_TAGS
from posteval.core.rewards.symbolic import equivalent


def grade(use, completion, truth, **options):
    if use == "math.symbolic":
        return equivalent(completion, truth)
    rows = pa.table({"completion": [completion], "ground_truth": [truth]})
    return pa.array(SCORERS[use](rows, BUILT_IN[use](**options))["score"])[0].as_py()


@pytest.mark.parametrize(
    ("completion", "truth", "score"),
    [
        (r"<answer>3\sqrt{5}</answer>", r"\sqrt{45}", 1),
        (r"<answer>3\sqrt{5}</answer>", "3", 0),
        ("<answer>3√5 cm</answer>", r"3\sqrt{5}", 1),
        ("<answer>sqrt(5)/2</answer>", r"\frac{\sqrt5}{2}", 1),
        ("Answer: 2π/3", r"\frac{2\pi}{3}", 1),
        ("Answer: x² − 1", "(x-1)(x+1)", 1),
        ("**Answer:** The vertex of \\( f \\) is \\( (2, -5) \\).", "(2,-5)", 1),
        ("Answer: (-5, 2)", "(2,-5)", 0),
        (r"\boxed{[0,100]}", "(0,100)", 0),
        (r"\boxed{(-\infty, 3] \cup (4, 5)}", r"(-\infty,3]\cup(4,5)", 1),
        (r"So $x = \boxed{1}$ or $x = \boxed{-4}$.", "-4, 1", 1),
        (r"So $x = \boxed{1}$ or $x = \boxed{-4}$.", "-4", 0),
        ("<answer>1 or 4</answer>", "4", 0),
        ("<answer>It is 1 or it is 4</answer>", "4", 0),
        ("<answer>not 4</answer>", "4", 0),
        (r"\boxed{3x+y-2=0}", "0", 0),
        (r"\boxed{y = 3x + 2}", "y=2+3x", 1),
        (r"\boxed{\frac{1}{2} mv^2}", "0.5", 0),
        (r"<answer>$.5\pi$</answer>", r"\frac{\pi}{2}", 1),
        (r"\boxed{2^5}", "32", 1),
        (r"\boxed{2n}", "2m", 0),
        (r"\boxed{y = 3}", "x = 3", 0),
        (r"\boxed{3}", "x = 3", 1),
        (r"\boxed{0.333333}", r"\frac13", 1),
        (r"\boxed{0.33}", r"\frac13", 0),
        (r"\boxed{1.414214}", r"\sqrt2", 1),
        (r"\boxed{0.00000001}", r"\frac{\pi}{10^8}", 0),
        (r"\boxed{7e-9}", "0.000000007", 1),
        (r"\boxed{45^\circ}", "45", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        (r"\boxed{\text{(B)}}", "B", 1),
        (r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}", 1),
        (r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}", 0),
        (r"With $a = 2$ the area is $\frac{\sqrt{3}}{4}$.", r"\frac{\sqrt3}{4}", 1),
        ("Take 2 of them. The length is 4√3.", r"4\sqrt{3}", 1),
        ("Take 2 of them. The length is 4√3.", "3", 0),
        ("1 + x", "x+1", 1),
        (r"\boxed{\frac{1}{2}}", r"It is half of $1$, so $\boxed{0.5}$.", 1),
        (r"<think>\boxed{x}", "x", 0),
        (r"\boxed{x^2 + 2t}", "x^2+2", 0),
        (r"\boxed{3c}", "3", 0),
        (r"\boxed{\frac{1}{2}h}", r"\frac{h}{2}", 1),
        (r"\boxed{2\sqrt{3} \text{ cm}^2}", r"\sqrt{12}", 1),
        (r"\boxed{2\sqrt{3}}", r"2\sqrt{3}\text{ inches}", 1),
        (r"\boxed{5 \text{ or more}}", "5", 0),
        (r"\boxed{40_8}", "40_9", 0),
        (r"\boxed{40_{9}}", "40_9", 1),
        (r"\boxed{2^{-99}}", r"\frac{1}{2^{98}}", 0),
        (r"\boxed{2^{-98}}", r"\frac{1}{2^{98}}", 1),
        (r"\boxed{\text{no}}", r"\text{on}", 0),
        (r"\boxed{\text{No}}", "no", 1),
        (r"\boxed{x \ge 5}", r"[5,\infty)", 1),
        (r"\boxed{x > 5}", r"[5,\infty)", 0),
        (r"\boxed{\emptyset}", r"\varnothing", 1),
        (r"\boxed{(1, 100)}", "(1,100)", 1),
    ],
)
def test_symbolic(completion, truth, score):
    assert grade("math.symbolic", completion, truth) == score


@pytest.mark.parametrize("use", ["math.numeric", "math.symbolic"])
def test_a_truth_that_may_be_negative_is_left_unscored_with_a_message(evaluate, use):
    truths = ["3.25", "(3.25)", "3.25-"]
    rows = [{"sample_id": truth, "output_text": "Answer: 3.25", "ground_truth": truth} for truth in truths]
    findings = evaluate(f'[[rewards]]\nname = "r"\nuse = "{use}"', checkpoints=[rows]).summary["findings"]
    (message,) = (finding["message"] for finding in findings if finding["code"] == "reward_errors")
    assert "2 of 3 rows" in message and "-3.25" in message


def test_symbolic_sees_the_prompt_beside_a_datasets_extra_info(evaluate):
    row = {"output_text": r"Try \boxed{x}, or", "ground_truth": "x", "extra_info": {"index": 0}}
    rows = [row | {"sample_id": prompt, "prompt": prompt} for prompt in ("Q", "Q<think>")]
    run = evaluate('[[rewards]]\nname = "r"\nuse = "math.symbolic"', checkpoints=[rows])
    assert value_of(run.summary, "reward/r", 0) == 0.5


def test_completions_that_other_tools_grade_wrongly(tmp_path):
    with (public_data("../cases") / "gradings.jsonl").open(encoding="utf-8") as lines:
        cases = list(map(json.loads, lines))
    write_jsonl(tmp_path / "1.jsonl", (case | {"sample_id": number} for number, case in enumerate(cases)))
    rewards = "".join(f'[[rewards]]\nname = "{use}"\nuse = "{use}"\n' for use in {case["reward"] for case in cases})
    scores = table_of(summarise(tmp_path, f'[checkpoints]\nglob = "*.jsonl"\n{rewards}'), "scores").to_pylist()
    assert [case for case, row in zip(cases, scores, strict=True) if (row[case["reward"]] or 0) != case["right"]] == []


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        *(
            (text, "B")
            for text in (
                *("B", "b", "(b)", "B.", "**B**", "Option B", "B) Vitamin A", "(B) 12 or more", "B. A red fox"),
                *(r"\boxed{\textbf{(B)}\ 12}", "ANSWER: $B$", "The correct option is (B).", "答案是Ｂ"),
                *("I think it's B.", "A good guess is B", "B, because A is too small", "Not A. The answer is B."),
                *("A is wrong, so B", "<think>A?</think>B<|im_end|>", "Answer: B\nA and C are myths."),
                "The answer is: B) Paris",
            )
        ),
        *((text, "B") for text in ("Answer: B. A and C", "(B) I only", "B. E. coli", "The answer is option b")),
        *((text, None) for text in ("It cannot be B.", "Answer: all except B", "(A) is wrong.", "Answer: B or c")),
        *((text, None) for text in ("Answer: Vitamin C", "Answer: 25 C", "A. Too small.\n\nB. Right.\n\nC. Too big.")),
        *((text, "A") for text in ("Answer: A since it fits", "A) Oslo\n\nExplanation: B) is a port.")),
        *(("A", "A"), ("The answer is A because B fails", "A"), ("Answer: I", "I")),
        *(
            (text, None)
            for text in (
                *("A or B", "Answer: A, B", r"\boxed{A/B}", "(A) or (B)", "A) one B) two", "A. B. C.", "Not B", ""),
                *("Because", "Answer: a cat", "I do not know", "<think>It is B", "Answer: Z"),
                r"\boxed{A} or \boxed{B}",
            )
        ),
    ],
)
def test_choice_pays_one_letter_at_most(completion, letter):
    assert [truth for truth in "ABCI" if grade("text.choice", completion, truth)] == ([letter] if letter else [])


@pytest.mark.parametrize(
    ("truth", "options", "score"),
    [
        ("(c)", {}, 1),
        ("C. Oslo", {}, 1),
        ('["A", "C"]', {}, 1),
        (2, {}, None),
        ("Oslo", {}, None),
        ("C", {"letters": "AB"}, None),
    ],
)
def test_a_choices_truth_is_a_letter(truth, options, score):
    assert grade("text.choice", "C", truth, **options) == score


@pytest.mark.parametrize(
    ("completion", "truth", "score"),
    [
        ("Oslo</s>", "Oslo", 1),
        ("It is north. The answer is **Oslo**.", "Oslo", 1),
        ("Answer: Washington, D.C.", "Washington, D.C.", 1),
        (r"\boxed{\text{New  York}}", "New York", 1),
        ("Answer: yes", "Answer: yes", 1),
        ("Bogota\u0301", "Bogotá", 1),
        ("It is Oslo", "Oslo", 0),
        ("Oslo", {"target": ["Christiania", "Oslo"]}, 1),
        ("Oslo", "['Christiania', 'Oslo']", 1),
        ("Oslo", {"city": "Oslo", "country": "Norway"}, None),
        ("Answer: C#", "C#", 1),
        ("Answer: A*", "A", 0),
        ("<think>Hm", "", 0),
        ("Answer: Oslo or Bergen", "Oslo", 0),
        ("<thinking>Oslo", "Oslo", 0),
        ("Bergen?<tool_call>{}</tool_call><tool_response>Bergen</tool_response>Oslo", "Oslo", 1),
        ("<tool_call>{}</tool_call><tool_response>Oslo</tool_response>", "Oslo", 0),
    ],
)
def test_exact_match(completion, truth, score):
    assert grade("text.exact_match", completion, truth) == score


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("<thinking>a</thinking><answer>1</answer><eos>", 1),
        ("<THINK>a</THINK><ANSWER>1</ANSWER>", 1),
        ("<answer>1</answer><think>a</think>", 0),
        ("<think>a<answer>1</answer></think>", 0),
        ("There are three hens and two ducks. <answer>5</answer>", 0),
    ],
)
def test_format_needs_tagged_reasoning_and_then_a_block(completion, score):
    assert grade("text.format", completion, "") == score


MARKS = ["<answer>{}</answer>", r"$\boxed{{{}}}$", "Answer: {}", "There are {} of them."]
"""In order of precedence."""
TOKENS = ["", "<|im_end|>", "<|endoftext|>", "</s>", "<|reserved_special_token_7|>", "<pad>", "<｜end▁of▁sentence｜>"]


@st.composite
def surrounded(draw):
    """A template for an answer and a wrong one: the answer is marked, and the wrong one is all around it."""

    def distractions(marks):
        pieces = st.tuples(st.sampled_from(marks), st.sampled_from(TOKENS))
        return "".join(
            f"{mark.replace('{}', '{wrong}')}{token}\n" for mark, token in draw(st.lists(pieces, max_size=3))
        )

    rank = draw(st.integers(0, 2))
    opener, closer = draw(
        st.sampled_from([*REASONING_TAGS.items(), ("", "</think>"), ("analysisSo", "assistantfinal")])
    )
    reasoning = draw(st.sampled_from(["", f"{opener}{distractions(MARKS)}{closer}"]))
    tool = draw(st.sampled_from(["", f"<tool_call>f</tool_call><tool_response>{distractions(MARKS)}</tool_response>"]))
    answer = MARKS[rank].replace("{}", "{answer}") + draw(st.sampled_from(TOKENS))
    return f"{reasoning}{tool}{distractions(MARKS[rank:])}{answer}\n{distractions(MARKS[rank + 1 :])}"


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(surrounded())
def test_what_surrounds_a_marked_answer_does_not_change_its_score(template):
    for use, answer, wrong in (
        ("math.numeric", "-1,250", "17"),
        ("math.symbolic", r"2\sqrt{7}", "17"),
        ("text.exact_match", "Oslo", "Bergen"),
        ("text.choice", "C", "D"),
    ):
        completion = template.format(answer=answer, wrong=wrong)
        assert (grade(use, completion, answer), grade(use, completion, wrong)) == (1, 0), (use, completion)
