"""DramaQA: frame folders by shot, questions about shots and scenes, a script and visual metadata."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from reelqa.common.errors import ReelError
from reelqa.common.grouping import grouped
from reelqa.common.limits import check_question
from reelqa.common.records import FOLDER_FPS, Box, Clip, Person, Question, Subtitle

from .columns import unread_notes
from .files import expecting, read_users_json, tidy
from .people import box_or_none
from .reader import Reader
from .videos import FRAME_SUFFIXES

SHOT_FOLDER = re.compile(r"(?:^|/)(AnotherMissOh\d\d)/(\d{3})/(\d{4})/$")
KEYS = {"qid", "que", "answers", "correct_idx", "vid", "videoType", "shot_contained", "q_level_mem", "q_level_logic"}


class DramaQa(Reader):
    layout = (
        "AnotherMissOh_images/AnotherMissOh01/001/0078/IMAGE_0000004295.jpg ...\n"
        "AnotherMissOhQA_train_set.json, AnotherMissOhQA_val_set.json, AnotherMissOhQA_test_set.json\n"
        "AnotherMissOh_script.json\n"
        "AnotherMissOh_Visual.json  (or AnotherMissOh01_visual.json ..., one for each episode)"
    )
    features = ("i3d", "boxes")
    question_files = ("AnotherMissOhQA_{split}_set",)

    @cached_property
    def found(self) -> dict[str, Clip]:
        names = ((name, folder) for folder in self.listing for name in self.listing.names_of(folder))
        shots = {"_".join(match.groups()): folder for name, folder in names if (match := SHOT_FOLDER.search(name))}
        return {id: Clip(id, folder[:-1]) for id, folder in shots.items() if self.frames(folder)}

    def frames(self, folder: str) -> list[str]:
        return [name.rpartition(".")[0] for name in self.listing[folder] if name.lower().endswith(FRAME_SUFFIXES)]

    @cached_property
    def scenes(self) -> dict[str, list[str]]:
        return grouped((shot[:-5], shot) for shot in sorted({*self.found, *self.known}))

    def read_file(self, path: str, split: str | None) -> list[Question]:
        file, questions = self.root / path, {}
        if not isinstance(records := read_users_json(file), list):
            raise ReelError(f"{file}: expected a list of questions")
        for number, record in enumerate(records, 1):
            where = f"{file}, record {number}"
            with expecting("a DramaQA question", where):
                question = self.question(record, split or "train")
            check_question(question.text, where)
            if question.id in questions:
                question = question._replace(id=f"{question.id}_{number}")
            questions[question.id] = question
        self.notes += unread_notes(path, (key for record in records for key in record if key not in KEYS))
        return list(questions.values())

    def question(self, record: dict[str, Any], split: str) -> Question:
        video, answer, shots = record["vid"], None, []
        if split != "test":  # test has no correct_idx, or one that means nothing
            if (index := int(record["correct_idx"])) not in range(len(record["answers"])):
                raise ValueError(f"correct_idx is {index}, with {len(record['answers'])} answers")
            answer = _tidy(record["answers"][index])
        if is_scene := video.endswith("_0000"):
            span = [int(number) for number in record.get("shot_contained") or (0, 9999)]
            shots = [shot for shot in self.scenes.get(video[:-5], []) if min(span) <= int(shot[-4:]) <= max(span)]
        levels = {"memory": record.get("q_level_mem"), "logic": record.get("q_level_logic")}
        return Question(
            id=str(record["qid"]),
            split=split,
            video=video,
            text=_tidy(record["que"]),
            answer=answer,
            type="scene" if is_scene else "shot",
            levels=tuple(f"{name} {level}" for name, level in levels.items() if level is not None),
            shots=tuple(shots),
        )

    def annotate(self, clips: dict[str, Clip]) -> dict[str, Clip]:
        if paths := self.files_named("AnotherMissOh_script"):
            file = self.root / self.choose(paths, "script")
            script = read_users_json(file)
            for id, clip in clips.items():
                with expecting("a shot's subtitles", f"{file}, shot {id}"):
                    clips[id] = clip._replace(subtitles=_subtitles(script.get(id) or {}))
        else:
            self.notes.append("AnotherMissOh_script.json was not found, so no subtitles were read.")
        for where, id, frames in self.visual_metadata():
            # Times come from the frames on disk, so a shot that was moved away keeps the people that it had.
            if id in clips and id in self.found:
                with expecting("a shot's frames and persons", where):
                    clips[id] = clips[id]._replace(people=_people(frames, self.frames(clips[id].path + "/")))
        return clips

    def visual_metadata(self) -> Iterator[tuple[str, str, Any]]:
        """Where it stands, the shot, and its frames: from one file, or from one for each episode."""
        whole = self.files_named("AnotherMissOh_visual")
        paths = [self.choose(whole, "visual metadata")] if whole else self.files_named(r"AnotherMissOh\d\d_v[^/]*")
        if not paths:
            self.notes.append("AnotherMissOh_Visual.json was not found, so no boxes or metadata were read.")
        self.sources += paths
        for path in paths:
            shots = read_users_json(file := self.root / path)
            with expecting("visual metadata by shot", file):
                if "visual_results" in shots:
                    shots = {shot["vid"]: shot["image_info"] for shot in shots["visual_results"]}
                entries = [(f"{file}, shot {id}", id, frames) for id, frames in shots.items()]
            yield from entries


class DramaQaChoice(DramaQa):
    parent = "dramaqa"

    def question(self, record: dict[str, Any], split: str) -> Question:
        options = tuple(map(_tidy, record["answers"]))
        if not isinstance(record["answers"], list) or len(options) < 2:
            raise ValueError("answers must be a list of several options")
        return super().question(record, split)._replace(options=options)


def _tidy(text: str | None) -> str:
    return tidy(text or "")


def _label(text: str | None) -> str:
    label = _tidy(text).lower()
    return "" if label == "none" else label


def _subtitles(shot: dict[str, Any]) -> tuple[Subtitle, ...]:
    lines = {
        Subtitle(float(line["st"]), float(line["et"]), _label(line.get("speaker")).title(), _tidy(line["utter"]))
        for line in shot.get("contained_subs") or ()
    }
    return tuple(sorted(line for line in lines if line.text))


def _people(frames: list[dict[str, Any]], on_disk: list[str]) -> tuple[Person, ...]:
    times = {name: index / FOLDER_FPS for index, name in enumerate(on_disk)}
    people = []
    for frame in frames:
        if (time := times.get(frame["frame_id"][-16:])) is None:
            continue
        for person in frame.get("persons") or ():
            info = person.get("person_info") or {}
            corners = [(info.get("full_rect") or {}).get(key) for key in ("min_x", "min_y", "max_x", "max_y")]
            given = [float(corner) for corner in corners if corner is not None and corner != ""]
            box = box_or_none(Box(*given)) if len(given) == 4 else None
            name = _label(person.get("person_id")).title()
            people.append(Person(time, name, _label(info.get("behavior")), _label(info.get("emotion")), box))
    return tuple(sorted(people, key=lambda person: person.time))
