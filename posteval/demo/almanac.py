"""Text to remember: an almanac of made-up facts, each stated in several ways."""

import re
from itertools import product
from random import Random

from posteval.core.retention import build_retention_slice

HELD_OUT = 0.15

BIRDS = ("heron", "wren", "owl", "finch", "crow", "swift", "plover", "robin")
PLACES = ("marsh", "orchard", "tower", "harbour", "quarry", "meadow", "mill", "forest")
FOODS = ("eels", "moths", "seeds", "snails", "berries", "beetles", "worms", "plums")
TIMES = ("dawn", "noon", "dusk", "midnight")
SEASONS = ("spring", "summer", "autumn", "winter")
WORDINGS = (
    "the {bird} nests by the {place} and eats {food} at {time}.",
    "the {bird} eats {food} at {time} and nests by the {place}.",
    "at {time} the {bird} leaves the {place} to find {food}.",
    "by the {place} the {bird} eats {food} at {time}.",
    "to find the {bird} wait by the {place} at {time} with {food}.",
    "with {food} at {time} the {bird} returns to the {place}.",
    "the {place} wakes at {time} when the {bird} eats {food}.",
    "when the {bird} leaves the {place} at {time} it eats {food}.",
    "the {bird} wakes at {time} and returns with {food} to the {place}.",
    "wait at {time} by the {place} and the {bird} returns with {food}.",
)


def sections() -> dict[str, str]:
    """Each bird's facts in each season and wording, by section id."""
    random = Random("almanac")
    places, foods = random.sample(PLACES, len(BIRDS)), random.sample(FOODS, len(BIRDS))
    facts = [
        {"bird": bird, "place": place, "food": food, "time": random.choice(TIMES)}
        for bird, place, food in zip(BIRDS, places, foods, strict=True)
    ]
    return {
        f"{fact['bird']}-{season}-{n}": f"Almanac: in {season} {text.format(**fact)}"
        for fact, season, (n, text) in product(facts, SEASONS, enumerate(WORDINGS))
    }


def for_training() -> list[str]:
    """All but the retention slice, whose sentences are new to the policy, though their facts are not."""
    held_out = build_retention_slice(sections(), HELD_OUT)
    return [text for section_id, text in sections().items() if section_id not in held_out]


def pieces() -> list[str]:
    """Its words, each with the space before it."""
    return sorted({piece for text in sections().values() for piece in re.findall(r" ?[\w:]+|\.", text)})
