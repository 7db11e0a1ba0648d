"""A generated story set in DramaQA's layout, in which each kind of question can be answered from one input alone."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

KINDS = {
    "What does Anna want?": "S",
    "How does Anna feel?": "M",
    "What color does Anna wear?": "B",
    "What does the wall do?": "V",
}
DRINKS = ("tea", "milk", "water", "coffee")
EMOTIONS = {"Happiness": "happy", "Sadness": "sad", "Anger": "angry", "Fear": "afraid"}
COLORS = {"red": (210, 30, 30), "green": (30, 170, 50), "blue": (30, 60, 210), "yellow": (230, 215, 40)}
# The wall's offset in pixels (down, right) in each frame. I3D tells these apart far better than it does directions.
MOTIONS = {
    "stays still": [(0, 0)] * 4,
    "slides sideways": [(0, 0), (0, 8), (0, 16), (0, 24)],
    "shakes gently": [(0, 0), (3, 0)] * 2,
    "keeps flashing": [(0, 0)] * 4,
}
ANSWERS = {
    "S": [f"Anna wants {drink}." for drink in DRINKS],
    "M": [f"Anna is {feeling}." for feeling in EMOTIONS.values()],
    "B": [f"Anna wears {color}." for color in COLORS],
    "V": [f"It {motion}." for motion in MOTIONS],
}
SIDE, FRAMES = 192, 4
SHOTS_A_SCENE = 8


def make_story(root: Path, shots: int, seed: int = 0, pool: tuple[int, int] = (12, 8)) -> None:
    """Write `shots` shots of four questions each: one shot for test, a quarter for val, and the rest for train.

    Shots share their frames byte for byte, so that few need extracting: `pool` counts the distinct sequences of train,
    and those of val and test. Each is a multiple of four.
    """
    rng = np.random.default_rng(seed)
    wall = _wall(rng)
    films = [[_film(wall, number % 4, rng) for number in range(count)] for count in pool]
    sizes = {"train": shots - max(shots // 4, 1) - 1, "val": max(shots // 4, 1), "test": 1}
    root = root / "AnotherMissOh"
    (root / "AnotherMissOh_QA").mkdir(parents=True)
    script, visual = {}, {}
    for (split, size), episode in zip(sizes.items(), (1, 13, 16), strict=True):
        own_films = films[split != "train"]
        picks = {kind: rng.permutation(np.arange(size) % 4).tolist() for kind in ANSWERS}
        questions = []
        for index in range(size):
            pick = {kind: picks[kind][index] for kind in ANSWERS}
            parts = f"AnotherMissOh{episode:02}", f"{index // SHOTS_A_SCENE + 1:03}", f"{index + 1:04}"
            vid, folder = "_".join(parts), root.joinpath("AnotherMissOh_images", *parts)
            folder.mkdir(parents=True)
            names = [f"IMAGE_{100 * index + 8 * frame:010}" for frame in range(FRAMES)]
            for name, jpeg in zip(names, own_films[pick["V"] + 4 * rng.integers(len(own_films) // 4)], strict=True):
                (folder / f"{name}.jpg").write_bytes(jpeg)
            times = {"st": f"{2 * index}.0", "et": f"{2 * index + 1}.3"}
            script[vid] = times | {
                "contained_subs": [times | {"speaker": "Anna", "utter": f"Some {DRINKS[pick['S']]}!"}]
            }
            info = {
                "behavior": "stand up",
                "emotion": list(EMOTIONS)[pick["M"]],
                "face_rect": dict.fromkeys(("min_x", "min_y", "max_x", "max_y"), ""),
                "full_rect": dict(zip(("min_x", "min_y", "max_x", "max_y"), _figure(pick["B"], margin=8), strict=True)),
            }
            visual[vid] = [{"frame_id": f"{vid}_{names[1]}", "persons": [{"person_id": "Anna", "person_info": info}]}]
            for text, kind in KINDS.items():
                question = {
                    "qid": 100_000 * episode + len(questions),
                    "que": text,
                    "answers": [*ANSWERS[kind], "Nobody knows."],
                    "vid": vid,
                    "videoType": "shot",
                    "shot_contained": [index + 1],
                    "q_level_mem": 2,
                    "q_level_logic": 1 + len(questions) % 2,
                }
                questions.append(question if split == "test" else question | {"correct_idx": pick[kind]})
        (root / "AnotherMissOh_QA" / f"AnotherMissOhQA_{split}_set.json").write_text(json.dumps(questions))
    (root / "AnotherMissOh_script.json").write_text(json.dumps(script))
    (root / "AnotherMissOh_Visual.json").write_text(json.dumps(visual))


def _figure(number: int, margin: int = 0) -> tuple[int, int, int, int]:
    """Corners of one of the four figures along the top. A margin keeps the wall's JPEG noise out of a box."""
    width = SIDE // 4
    return number * width + margin, margin, (number + 1) * width - margin, width - margin


def _wall(rng: np.random.Generator) -> np.ndarray:
    """[SIDE, SIDE] speckles that wrap around and favour no direction, so that one frame says nothing of the motion."""
    frequency = np.hypot(*np.meshgrid(*[np.fft.fftfreq(SIDE)] * 2))
    smooth = np.fft.ifft2(np.fft.fft2(rng.normal(size=(SIDE, SIDE))) * np.exp(-((frequency * 6) ** 2))).real
    return 128 + 100 * np.tanh(2 * smooth / smooth.std())


def _film(wall: np.ndarray, motion: int, rng: np.random.Generator) -> list[bytes]:
    start = rng.integers(SIDE, size=2)
    shades = np.array(list(COLORS.values())) + rng.integers(-6, 7, size=(4, 3))
    jpegs = []
    for frame, offset in enumerate(list(MOTIONS.values())[motion]):
        grey = np.roll(wall, start + offset, (0, 1))
        if motion == 3 and frame % 2:  # the speckles' negative is just more speckles
            grey = 256 - grey
        image = Image.fromarray(grey.astype(np.uint8)).convert("RGB")
        for number, shade in enumerate(shades.tolist()):
            image.paste(tuple(shade), _figure(number))
        image.save(buffer := io.BytesIO(), "JPEG", quality=80)
        jpegs.append(buffer.getvalue())
    return jpegs
