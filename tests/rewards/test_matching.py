"""Logged prompts against the dataset's, in the forms that trainers log them."""

import json
import random

import pytest

from helpers import public_data
from posteval.core.rewards.matching import PromptIndex

QUESTIONS = ["What is 2 + 3", "What is 2 + 35", "Name a fruit", "Name a fruit that is red", "天空是什么颜色"]


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


TEMPLATES = {
    "bare": lambda q: q,
    "messages": lambda q: [system("Be brief."), user(q)],
    "parts": lambda q: [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}],
    "instructed messages": lambda q: [user(f"Question: {q} Think step by step.")],
    "chatml": lambda q: f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n",
    "chatml decoded": lambda q: f"system\nYou are Qwen.\nuser\n{q}\nassistant\n",
    "llama decoded": lambda q: f"system\n\nToday Date: 26 Jul 2024\n\nuser\n\n{q}assistant\n\n",
    "mistral": lambda q: f"<s>[INST] {q}[/INST]",
    "crlf": lambda q: f"User:\r\n{q.replace(' ', '  ')}\r\nAssistant:",
    "chinese": lambda q: f"问题{q}请回答",
}


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
@pytest.mark.parametrize("stored", [str, lambda q: [system("Be brief."), user(q)]], ids=["text", "messages"])
def test_each_prompt_finds_its_own_row_alone_or_among_others(template, stored):
    index = PromptIndex([stored(question) for question in QUESTIONS])
    logged = [template(question) for question in QUESTIONS]
    expected = [[row] for row in range(len(QUESTIONS))]
    assert index.match(logged) == expected
    assert [index.match([prompt])[0] for prompt in logged] == expected


@pytest.mark.parametrize("unknown", ["What is 2 + 31", "What is 2 + 3.5", "What is 2 + 3 + 4", "12 * 4", "7 + 2 * 4"])
def test_a_question_inside_a_longer_number_or_formula_is_no_match(unknown):
    assert PromptIndex(["What is 2 + 3", "2 * 4"]).match([f"user\n{unknown}\nassistant\n"]) == [[]]


def test_a_question_that_only_starts_like_a_known_one_is_no_match():
    logged = [TEMPLATES["chatml decoded"](q) for q in ("What is 2 + 3", "What is 2 + 35", "Name a fruit or a nut")]
    assert PromptIndex(QUESTIONS).match(logged) == [[0], [1], []]


def test_a_worked_example_from_the_dataset_is_not_taken_for_the_question():
    index = PromptIndex(QUESTIONS)
    logged = [f"Q: Name a fruit that is red\nA: Cherry\nQ: {q}\nA:" for q in (*QUESTIONS[:2], "Why?", "How?")]
    assert index.match(logged) == [[0], [1], [], []]
    assert index.match(logged[2:]) == [[], []]
    assert index.match(logged[:1]) == [[]]


def test_other_turns_tell_rows_with_one_question_apart():
    said = {"role": "assistant", "content": "Done."}
    index = PromptIndex(
        [
            [system("Answer in French."), user("Say hello.")],
            [system("Answer in German."), user("Say hello.")],
            [user("Count to 3."), said, user("Go on.")],
        ]
    )
    assert index.match(["system\nAnswer in German.\nuser\nSay hello.\nassistant\n"]) == [[1]]
    assert index.match([[system("Be kind."), user("Say hello.")]]) == [[0, 1]]
    assert index.match([[user("Count to 3."), said, user("Go on.")], [user("Sing."), said, user("Go on.")]]) == [
        [2],
        [],
    ]


def test_image_marks_and_special_tokens_in_the_dataset_are_not_looked_for():
    index = PromptIndex([[user("<image>How many cats?")], "<|im_start|>user\nHow many dogs?<|im_end|>\n"])
    assert index.match(["user\nHow many cats?\nassistant\n", "user\nHow many dogs?\n", None]) == [[0], [1], []]


def test_real_questions_match_their_own_rows_and_held_out_ones_match_none():
    lines = next(public_data("gsm8k").glob("*.jsonl")).read_text().splitlines()
    questions = [json.loads(line)["question"] for line in lines]
    random.Random(0).shuffle(questions)
    index = PromptIndex(questions[:1000])
    found = index.match([TEMPLATES["llama decoded"](f"{q} Put the answer in a box.") for q in questions])
    assert found == [[row] for row in range(1000)] + [[]] * (len(questions) - 1000)
