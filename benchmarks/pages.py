"""The web page and the report, timed in Chromium."""

import itertools
import json
import statistics
import time
from contextlib import closing
from pathlib import Path

import made_up  # noqa: F401  (which makes the tests' helpers importable)
import numpy as np
from harness import Row, Setup, seconds

QUESTIONS, VIDEOS = 72_821, 2_990  # as MSRVTT-QA's test has
# Each returns the seconds until the browser has drawn the result.
UNTIL = """async (done) => {
  const start = performance.now(), frame = () => new Promise(requestAnimationFrame);
  ACTION;
  do await frame(); while (!document.querySelector(done));
  await frame();
  return (performance.now() - start) / 1000;
}"""
ASK = UNTIL.replace("ACTION", "document.getElementById('ask').click()")
EXPLAIN = UNTIL.replace("ACTION", "document.querySelector('#answers details').open = true")
FILTER = UNTIL.replace("ACTION", "document.getElementById('filters').dispatchEvent(new Event('input'))")


def in_the_page(answerer, video, questions, note):
    from browsing import chromium, visiting

    from reelqa.infer.page import serve

    times = []
    with closing(serve(answerer, 0)) as server, chromium() as browser, visiting(browser, server.local_url) as page:
        page.locator("#video").set_input_files(video)
        for question in itertools.islice(questions, 10):
            page.locator("#question").fill(question)
            answering = page.evaluate(ASK, "#answers > :first-child .answer")
            times.append((answering, page.evaluate(EXPLAIN, "#answers > :first-child .figure")))
    answering, explaining = map(statistics.median, zip(*times[1:], strict=True))
    yield Row(name="a further question in the page", unit="s", ours=answering, target="0.4 s", note=note)
    yield Row(name="its evidence and steps", unit="s", ours=explaining, note=note)


def large_set(folder: Path, clips: list[Path], random: np.random.Generator) -> Path:
    """Made-up words, as many and as unevenly used as real ones. Returns the predictions."""
    words = ["".join(random.choice(list("etaoinshrdlu"), random.integers(3, 9))) for _ in range(8000)]

    def some(count: int) -> list[str]:
        return [words[rank % len(words)] for rank in random.zipf(1.2, count)]

    (folder / "video").mkdir(parents=True)
    for number, clip in zip(range(VIDEOS), itertools.cycle(clips)):
        (folder / f"video/video{number}.mp4").symlink_to(clip.resolve())
    asked, said = [], []
    for number, (answer, prediction) in enumerate(zip(some(QUESTIONS), some(QUESTIONS), strict=True)):
        text = " ".join([random.choice(["what", "who", "how", "when", "where"]), *some(3 + random.poisson(3.4))])
        asked.append({"id": number, "video_id": number % VIDEOS, "question": f"{text}?", "answer": answer})
        said.append({"id": number, "prediction": prediction, "confidence": random.random()})
    (folder / "test_qa.json").write_text(json.dumps(asked))
    (predictions := folder.with_name("predictions.json")).write_text(json.dumps(said))
    return predictions


def report(setup: Setup):
    from browsing import chromium, visiting
    from videos import write_video

    from reelqa.extract import sample_frames
    from reelqa.train import score

    random, data, out = np.random.default_rng(0), setup.work / "large", setup.work / "large-scores"
    if setup.videos:
        clips = sorted(setup.videos.rglob("*.mp4"))
    else:
        noise = random.integers(256, size=(50, 4, 240, 320, 3), dtype=np.uint8)
        clips = [write_video(setup.work / f"noise/{number}.mp4", frames) for number, frames in enumerate(noise)]
    predictions = large_set(data, clips, random)
    note = f"{QUESTIONS:,} questions about {VIDEOS:,} videos, which are links to {len(clips):,}"

    def distinct_frames(path: Path, count: int) -> np.ndarray:
        """The report holds equal pictures only once."""
        return np.roll(sample_frames(path, count), 3 * (int(path.stem.removeprefix("video")) // len(clips)), axis=2)

    for name, frames in ("without frames", None), ("with frames", distinct_frames):
        options = {"data": data, "cache": setup.work / "no-cache", "frames": frames}
        took = seconds(lambda options=options: score(predictions, "msrvtt", out, **options), repeats=1, warm_up=0)
        yield Row(name=f"scoring and writing the report, {name}", unit="s", ours=took, note=note)
    yield Row(name="its size", unit="MB", ours=(out / "report.html").stat().st_size / 1e6, target="25 MB")
    with chromium() as browser:
        start = time.perf_counter()
        with visiting(browser, (out / "report.html").as_uri()) as page:
            page.wait_for_selector("#list img")
            yield Row(name="opening it", unit="s", ours=time.perf_counter() - start, target="2 s")
            times = []
            for field, value in [("words", word) for word in ("w", "what", "e*", "who *s", "")] + [("order", "rising")]:
                page.evaluate("([id, value]) => document.getElementById(id).value = value", [field, value])
                times.append(page.evaluate(FILTER, "#list"))
            yield Row(name="a filter", unit="s", ours=statistics.median(times), note=f"the slowest: {max(times):.2f} s")


BENCHMARKS = {"report": report}
