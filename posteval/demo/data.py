"""The fixed files that every checkpoint is measured on."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from random import Random

from posteval.demo import almanac, task

CLIPS = 64


def write_data(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = Random("data")
    clips = [task.draw_clip(random) for _ in range(CLIPS)]
    solved = {f"clip-{n}": clip.prompt + task.answer(clip.forged) for n, clip in enumerate(clips)}
    for name, sections in (("almanac", almanac.sections()), ("validation", solved)):
        write_jsonl(folder / f"{name}.jsonl", ({"section_id": key, "text": text} for key, text in sections.items()))
    write_jsonl(folder / "pairs.jsonl", pairs(clips, random))
    (folder / "prompts.txt").write_text("".join(clip.prompt + "\n" for clip in clips), encoding="utf-8")


def pairs(clips: list[task.Clip], random: Random) -> Iterator[dict[str, object]]:
    """The chosen answer is right, and shows its reasoning. The rejected one lacks the reasoning, or is the novice's."""
    for n, clip in enumerate(clips):
        yield {
            "prompt": clip.prompt,
            "chosen": task.reasoned(clip, clip.forged),
            "rejected": task.novice(clip, random) if n % 2 else task.answer(clip.forged),
            "gt": clip.truth,
        }


def write_jsonl(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
