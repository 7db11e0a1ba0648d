"""Random sequences of ordinary events: no features are lost, no video gets another's, and none changes its split."""

import os
import random
import re
from itertools import count

import numpy as np
import pytest
from text_videos import features_of
from toy import write_questions

from reelqa.cache import FeatureCache, feature_set, upkeep
from reelqa.common.errors import ReelError
from reelqa.extract import extract

SEQUENCES = int(os.environ.get("REELQA_TEST_SEQUENCES", 25))
FOLDERS = ["", "clips", "clips/more", "other"]


class World:
    """A user's folder, and what should be true of the cache. Each video has one question, which is its name."""

    def __init__(self, root, chance):
        self.root, self.chance, self.numbers = root, chance, count()
        self.cache = FeatureCache()
        self.files = {}  # by name, for the videos on disk
        self.content = {}  # by name: what the video is, or last was
        self.stored = {}  # by name: the content that it last had features for
        self.versions = {}  # by name: all that it has been
        self.splits = {}  # by name and content
        self.asked = []
        self.harmed = set()  # files of the cache that were damaged since the last repair
        for _ in range(6):
            self.add()

    def put(self, name, content):
        folder = self.chance.choice(FOLDERS)
        path = self.files.setdefault(name, self.root / folder / f"{name}.mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        os.utime(path, ns=(0, next(self.numbers)))  # the clock may not tick between two events
        self.content[name] = content
        self.versions.setdefault(name, set()).add(content)

    def fresh_content(self):
        return str(next(self.numbers)).ljust(self.chance.choice([10, 10, 20])).encode()

    def some_video(self):
        return self.chance.choice(sorted(self.files))

    def write_questions(self):
        write_questions(self.root / "questions.csv", [(name, name, "yes") for name in self.asked])

    def add(self, content=None):
        self.put(name := f"v{next(self.numbers)}", content or self.fresh_content())
        self.asked.append(name)
        self.write_questions()

    def copy(self):
        self.add(self.content[self.some_video()])

    def replace(self):
        self.put(self.some_video(), self.fresh_content())

    def swap(self):
        first, second = self.chance.sample(sorted(self.files), 2)
        contents = self.content[first], self.content[second]
        self.put(first, contents[1])
        self.put(second, contents[0])

    def move(self):
        name = self.some_video()
        target = self.root / self.chance.choice(FOLDERS) / f"{name}.mp4"
        target.parent.mkdir(parents=True, exist_ok=True)
        self.files[name] = self.files[name].rename(target)

    def remove(self):
        if len(self.files) > 3:
            self.files.pop(self.some_video()).unlink()

    def ask_about_fewer(self):
        self.asked = self.chance.sample(sorted(self.content), max(len(self.content) - 2, 4))
        self.write_questions()

    def remove_the_questions(self):
        (self.root / "questions.csv").unlink(missing_ok=True)

    def copy_the_folder_back(self):
        """As from a backup: the same files with new times."""
        for path in self.files.values():
            os.utime(path, ns=(0, next(self.numbers)))

    def extract(self):
        assert not extract("pets").failed
        self.harmed.clear()
        for name, values in self.features_by_name().items():
            if name in self.files:
                assert values is not None, f"extract passed over {name}"
                self.stored[name] = self.content[name]

    def damage(self):
        files = sorted(path for path in self.cache.path.rglob("*") if path.is_file())
        if not (files := [path for path in files if str(path).removesuffix(".copy") not in self.harmed]):
            return
        path = self.chance.choice(files)
        self.harmed.add(str(path).removesuffix(".copy"))
        before, data = self.intact_contents(), bytearray(path.read_bytes() or b"?")
        data[self.chance.randrange(len(data))] ^= 1
        harm = self.chance.choice([data, data[: len(data) // 2], None])
        path.unlink() if harm is None else path.write_bytes(harm)
        if path.suffix == ".h5":
            lost = before - self.intact_contents()
            self.stored = {name: content for name, content in self.stored.items() if content not in lost}

    def verify(self):
        upkeep.verify(self.cache)

    def gc(self):
        upkeep.collect(self.cache, delete=True)

    def intact_contents(self):
        """Straight from the shards' bytes."""
        shards = [feature_set.FeatureSet(folder, None) for folder in self.cache.path.glob("features/*")]
        held = {place[0].values(place[1]).tobytes() for s in shards for key in s.index if (place := s.locate(key))}
        return {content for own in self.versions.values() for content in own if features_of(content).tobytes() in held}

    def features_by_name(self):
        """As training would get them, with None for a video that counts as not extracted."""
        manifest = self.cache.manifest()
        dataset = manifest.dataset()
        found = next(iter(self.cache.fitting(manifest, "clip", dataset.clips)), {})
        for question in dataset.questions:
            key = question.text, self.content[question.text]
            is_as_recorded = question.video in found and question.text in self.files
            if is_as_recorded and question.split == "test" and len(self.versions[question.text]) == 1:
                assert self.splits.get(key, "test") == "test", f"{question.text} became a test video"
            if is_as_recorded:
                self.splits[key] = question.split
        self.paths = {q.text: dataset.clips[q.video].path for q in dataset.questions if q.video in dataset.clips}
        intact = {video: found[video] for video in found if video in found}
        return {question.text: intact.get(question.video) for question in dataset.questions}

    def check(self):
        intact = self.intact_contents()
        for name, content in list(self.stored.items()):
            if content != self.content[name] and self.content[name] in intact:  # replaced, and no longer needed
                del self.stored[name]
        assert set(self.stored.values()) <= intact
        if not self.cache.manifests():
            return
        has_questions, spec_is_sound = (self.root / "questions.csv").exists(), bool(self.cache.feature_sets())
        for name, values in self.features_by_name().items():
            # Without its question file the folder is not read again, so a video that has moved is not at hand.
            at_hand = name in self.files and (has_questions or self.root / self.paths.get(name, "") == self.files[name])
            if values is not None:
                right = [self.content[name]] if at_hand else self.versions[name]
                assert any(np.array_equal(values, features_of(content)) for content in right), name
            elif spec_is_sound and len(self.versions[name]) == 1:
                assert name not in self.stored, f"{name} has lost its features"


EVENTS = ["extract"] * 4 + ["gc", "damage", "move"] * 2 + ["add", "copy", "replace", "swap", "remove", "verify"]
EVENTS += ["ask_about_fewer", "remove_the_questions", "write_questions", "copy_the_folder_back"]


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_ordinary_events_lose_and_mix_up_nothing(pets, monkeypatch, seed):
    monkeypatch.setattr(feature_set, "PUBLISH_SECONDS", seed % 2 * 30)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    chance = random.Random(seed)
    world = World(pets, chance)
    for event in ["extract", *chance.choices(EVENTS, k=30)]:
        print(event)
        try:
            getattr(world, event)()
            world.check()
        except ReelError as error:
            # Moved and replaced while no question named it, a video may as well be a new one. The user must say.
            ambiguous = re.search(r"'(v\d+)' could be", str(error))
            assert ambiguous and len(world.versions[ambiguous[1]]) > 1, error
            break
