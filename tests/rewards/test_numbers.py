from fractions import Fraction

import pytest

from posteval.core.rewards.numbers import same_number
from posteval.core.rewards.numeric import final_number, stated_number, true_number

VALUES = {
    "signs": [("- 7", -7), ("−7", -7), ("–7", -7), ("+7", 7), ("-$5", -5), (r"-\$5.50", "-11/2"), ("negative 3", -3)],
    "spelled signs": [("minus 3", -3), ("It is minus 3", -3), ("负3", -3), ("—3", -3)],
    "scales": [
        *((text, 2_000_000) for text in ("2 Million", "2 millions", "$2M", r"\$2000k", "20 hundred thousand", "2百万")),
        *((text, 2) for text in ("2千克", "2K", "2 dozen eggs")),
    ],
    "thousands": [
        *((text, 1_234_567) for text in ("1,234,567", "1 234 567", "1'234'567", "12,34,567", "1.234.567")),
        *((text, 1000) for text in ("1{,}000", r"\$1,\!000", r"1\,000", "1\u202f000")),
        ("1.234,5", "2469/2"),
    ],
    "decimals": [
        (".25", "1/4"),
        ("$.25$.", "1/4"),
        ("007", 7),
        ("29.00", 29),
        ("3{,}5", "7/2"),
        (r"0.1\overline{6}", "1/6"),
    ],
    "fractions": [
        *((text, "3/4") for text in ("3/4", "3 / 4", "¾", r"\frac34", r"\dfrac{3}{4}", r"\frac{-3}{-4}", "3⁄4")),
        *((text, "-7/4") for text in ("-1¾", "-1 3/4", r"-1\frac{3}{4}", r"- \tfrac{7}{4}", "-1 and 3/4")),
    ],
    "exponents": [
        *((text, 6100) for text in ("6.1e3", "6.1E+03", r"6.1\times10^3", "6.1 × 10³", r"6.1 \cdot 10^{3}")),
        *((text, "1/100") for text in ("10^{-2}", "10⁻²", "1 x 10^-2", "1*10**(-2)")),
        ("1.5 million", 1_500_000),
        (r"2 \text{ billion}", 2 * 10**9),
        ("3万", 30_000),
    ],
    "scripts": [
        ("５８", 58),
        ("٥٨", 58),
        ("५८", 58),
        ("٢٫٥", "5/2"),
        ("五十八", 58),
        ("一百零五", 105),
        ("Fifty-eight", 58),
    ],
    "units": [
        (text, 12)
        for text in (
            *("12 cm", "12cm", "12 m/s", r"12\,\text{m}^2", r"12 \text{ cm}^{3}", "12 cm²", "12°", r"12^\circ"),
            *("12 °C", r"12\%", "€12", "12 €", "12 dollars a day", r"\text{12 apples}", "12th", r"12^{\text{th}}"),
            *("12个", "Rs. 12", "12 square feet", r"12\ \mathrm{m/s^2}", "12-year-old", r"\mathbf{12}", "12 km/h"),
            *("US$12", r"12\mu m", "12 p.m."),
        )
    ],
    "sentences": [
        (text, 12)
        for text in (
            *("x = 12", r"\( f(3) = 12 \)", r"a_1 + b = 12", r"\angle ABC = 12^\circ", "3 * 4 = 12", r"x \approx 12"),
            *("(12)", "**12**", "about 12", "She has 12 left!", "The sum of 5 and 7 is 12."),
            *("After 3 days she has 12.", "12, because 3 times 4 is 12", "12 (one dozen)", "12, not 13"),
            *("12 (5 + 7)", "12 or 12.0", "24/2 (12)", "答案是12", "The total: 12"),
            *("Ann, 9, owns **12** hats and 2 coats.", "She buys 5. Then she finds 7. So she has 12.", r" 12 \\"),
        )
    ],
}
NO_VALUE = {
    "lists": ["3, 4, 12", "3; 12", "3\n12", "3 and 12", "(3, 12)", "[0,120]", "(12, 12)", "x = 3, y = 12", "3=4=12"],
    "hedges": [
        *("3 or 12", "12 (or 3)", "12 or more", "x=3 or x=12", "It is 3. It is 12.", "between 3 and 12", "3-12"),
        *("3 to 12", "not 12", "at least 12", "less than 12", "**3** or 12", "It is 3, or it is 12", "12 (13)"),
        "12 (maybe 3)",
    ],
    "expressions": [
        *("12x", "12 x", "x+12", "x - 12", "12 - x", "12ab", "12 xy", "12i", "x/12", "12/x", r"\frac{12}{n}"),
        *("2^{12}", "12^2", r"\sqrt{12}", "√12", "sqrt(12)", "12π", r"12\pi", "12 pi", r"\pm 12", "±12", "12!"),
        *("x > 12", "x ≤ 12", "3x - y = 12", "x^2 = 12", "101_2", "12:45", "12 hours 5 minutes", r"\log 12"),
        *("12(x+1)", "12 squared", "f(12)", "-(12)"),
    ],
    "other values": [
        *("half of 12", "twice 12", "12 and a half", "12 hundredths", "12-", "below 12", "anything except 12"),
        *("It cannot be 12", "12, six, seven"),
    ],
    "nothing": ["", " ", "x", "I don't know", "1/0", "1" * 500],
}


def cases(table):
    return [pytest.param(case, id=f"{kind}-{number}") for kind in table for number, case in enumerate(table[kind])]


@pytest.mark.parametrize("case", cases(VALUES))
def test_a_marked_answer_is_read_as_people_write_it(case):
    text, value = case
    assert getattr(stated_number(text), "value", None) == Fraction(value), text


@pytest.mark.parametrize("text", cases(NO_VALUE))
def test_a_list_a_hedge_or_an_expression_is_no_number(text):
    assert stated_number(text) is None, text


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("It costs $29.00", 29),
        ("72 clips, altogether.", 72),
        ("So 3, then 1,000.", 1000),
        ("1, 2,3", 3),
        ("between 3-5", 5),
        ("it fell to -$5", -5),
        ("so 16 - 3", 3),
        (r"so \(x = - \frac{1}{4}\)", "-1/4"),
        ("温度为-3度", -3),
        ("about .5", "1/2"),
        ("1e-05", "1/100000"),
        ("First 2. The mass is about 3.2 × 10^4 kg.", 32_000),
        ("Take 2 steps: the area is **18 cm^2**.", 18),
        ("After 3 tries, المجموع ٤٧", 47),
        ("We need 2 1/2 cups", "5/2"),
        ("7\n" + "no more numbers\n" * 100, 7),
        *(
            (text, None)
            for text in ("It is 2√5.", "It is 2^8", "We get 3π", "at 7:15", r"so \frac{x}{9}", "It is 11_2")
        ),
    ],
)
def test_the_last_number_of_an_unmarked_reply(text, value):
    number, rule = final_number(text)
    assert (number and number.value, rule) == (value and Fraction(value), "last_number")


@pytest.mark.parametrize(
    ("said", "truth", "same"),
    [
        ("10000000000000000001", "10000000000000000000", False),
        ("10000000000.5", "10000000000.4", False),
        ("0.00000000001", "0.00000000002", False),
        ("0.1234567890123456789", "0.1234567890123456788", False),
        ("0.3", str(0.1 + 0.2), True),
        ("0.1", "0.10000000149011612", True),  # a float32
        ("1/3", str(1 / 3), True),
        ("0.6666666667", "2/3", True),
        ("0.667", "2/3", False),
        ("25%", "0.25", True),
        ("25%", "25", True),
        ("0.25", r"25\%", True),
        ("0.25%", "25%", False),
    ],
)
def test_numbers_are_compared_exactly(said, truth, same):
    assert same_number(stated_number(said), true_number(truth)) == same


@pytest.mark.parametrize(
    ("truth", "value"),
    [
        ("3^2 is nine\n#### 9", 9),
        ("She has 4 + 5 = 9.\nA: 9", 9),
        ("First 4.\nThen 5 more make 9.", 9),
        (r"So it is $\boxed{9}$, as 3 shows.", 9),
        *((text, None) for text in ("4, 9", "x + y = 9", r"3\sqrt{9}", "nine", "None", "1001_9", "9:30")),
        *((text, None) for text in ("(9)", "($9.00)", "$(9,000)", "(9%)", "9-", "9.00 CR", "9K", "4\n9")),
    ],
)
def test_a_ground_truth_is_one_value_or_a_worked_solution(truth, value):
    assert getattr(true_number(truth), "value", None) == value
