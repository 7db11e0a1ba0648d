"""The demo's data: short GIFs of a shape that drifts and changes colour, with generated questions."""

import csv
import itertools
import random
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 30, 30), "green": (30, 160, 50), "blue": (30, 70, 220), "yellow": (240, 205, 20)}
SHAPES = {"circle": 60, "square": 4, "triangle": 3}  # corners
SPLITS = {"train": 72, "val": 18, "test": 36}  # clips; each 36 hold every shape with every pair of colours once
FIRST, LAST, SHAPE = "what colour is the shape at first?", "what colour is the shape at the end?", "what shape is it?"
SIDE, POSES, HOLD = 224, 4, 4  # a pose is held for several frames, which CLIP then encodes once


def draw_clip(path: Path, shape: str, first: str, last: str, chance: random.Random) -> None:
    radius, grey = chance.randint(50, 75), chance.randint(215, 255)
    start, end = ([chance.randint(radius, SIDE - radius) for _ in "xy"] for _ in range(2))
    palette = np.full((256, 4), 255, np.uint8)  # alpha, red, green, blue
    palette[:3, 1:] = (grey,) * 3, COLOURS[first], COLOURS[last]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, av.open(file, "w", format="gif") as container:  # PIL would merge equal frames
        stream = container.add_stream("gif", 10, width=SIDE, height=SIDE, pix_fmt="pal8")
        for pose, (x, y) in enumerate(np.linspace(start, end, POSES).tolist()):
            image = Image.new("L", (SIDE, SIDE))
            ImageDraw.Draw(image).regular_polygon((x, y, radius), SHAPES[shape], fill=1 if pose < POSES / 2 else 2)
            for _ in range(HOLD):
                container.mux(stream.encode(av.VideoFrame.from_ndarray((np.array(image), palette), "pal8")))  # type: ignore
        container.mux(stream.encode())


def draw_set(root: Path) -> None:
    """Write clips and train.csv, val.csv and test.csv. Only frame order tells the first colour from the last."""
    chance = random.Random(0)
    kinds = [(shape, *colours) for shape in SHAPES for colours in itertools.permutations(COLOURS, 2)]
    for split, count in SPLITS.items():
        chance.shuffle(kinds)
        rows = [("video", "question", "answer")]
        for number, (shape, first, last) in zip(range(count), itertools.cycle(kinds)):
            video = f"clips/{split}{number:03}.gif"
            draw_clip(root / video, shape, first, last, chance)
            rows += [(video, FIRST, first), (video, LAST, last), (video, SHAPE, shape)]
        with open(root / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
