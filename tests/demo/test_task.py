from random import Random

from posteval.demo import almanac, task
from posteval.demo.policy import POSITIONS
from posteval.demo.tokens import UNKNOWN, decode, encode


def test_every_text_fits_the_model_and_survives_tokenising():
    random = Random(0)
    clips = [task.draw_clip(random) for _ in range(300)]
    texts = [clip.prompt + text for clip in clips for text in (task.novice(clip, random), task.answer(clip.forged))]
    texts += almanac.sections().values()
    ids = encode(texts)
    assert ids.shape[1] <= POSITIONS
    assert not (ids == UNKNOWN).any()
    assert decode(ids) == texts


def test_a_clip_shows_its_forged_stretches():
    random = Random(0)
    clips = [task.draw_clip(random) for _ in range(300)]
    assert {len(clip.forged) for clip in clips} == {1, 2}
    for clip in clips:
        forged = [second for start, end in clip.truth for second in range(start, end)]
        assert forged == sorted(set(forged))
        for second, look in enumerate(clip.looks):
            assert look in (("warp", "blur") if second in forged else ("calm", "glare", "blur"))


def test_reasoning_is_written_as_the_rewards_read_it():
    clip = task.Clip(("calm", "warp", "warp", *["glare"] * 7), ((1, 3),))
    assert task.reasoned(clip, ((1, 3), (5, 6)), [True, False]) == (
        "<think>\n<timestep>1 to 3</timestep> Observed: warp. If authentic: calm. Ruled out: a cut."
        "\n<timestep>5 to 6</timestep> Observed: glare.</think><answer>1 to 3; 5 to 6</answer>"
    )
