const SHORT_SECONDS = 120; // a longer video is not read before a question says which span of it is meant
const SAME_LENGTH = 0.25; // seconds by which the browser's idea of a video's length may differ from ours
const INTO_FRAME = 0.008; // seconds, so that neither rounding nor a slightly late start shows the frame before
const TRACED = 5; // answers

const player = byId("player");
const form = byId("asking");

/** The video on the page. Each has its own list of answers, so a late one never lands in another's. */
let current = null;
let filmSpan = null; // whose frames are under the player

async function post(address, body, signal) {
  let response;
  try {
    response = await fetch(address, { method: "POST", body, signal });
  } catch {
    throw new Error("the server does not answer, or a file has changed since it was chosen.");
  }
  const result = await response.json();
  if (!response.ok) throw Object.assign(new Error(result.error), { status: response.status });
  return result;
}

function upload(files) {
  const body = new FormData();
  for (const file of files) body.append("video", file);
  return post("api/videos", body); // never cut short, since deleting it takes its id
}

/** `fields` are [name, value] pairs. A video that the server has lost, as by a restart, is sent again. */
async function askAbout(video, address, fields) {
  const send = ({ video_id }) => {
    const body = new FormData();
    for (const [name, value] of [["video_id", video_id], ...fields]) body.append(name, value);
    return post(address, body, video.leaving.signal);
  };
  const used = video.uploaded;
  try {
    return await send(await used);
  } catch (error) {
    if (error.status !== 404) throw error;
    // Only the first question to notice sends it. If that fails, the next one to ask tries again.
    if (video.uploaded === used) video.uploaded = upload(video.files).catch(() => used);
    return send(await video.uploaded);
  }
}

// The video

/** The last video stays in reserve until the server has accepted this one, so that a wrong drop loses nothing. */
async function openVideo(files, name = files.length > 1 ? `${files.length} frames` : files[0]?.name) {
  if (!name) return;
  const reserve = current?.isAccepted ? current : current?.reserve;
  if (current !== reserve) discard(current);
  const video = { files, name, reserve, answers: [], inputs: new Map(), leaving: new AbortController() };
  show(video);
  byId("video-status").textContent = `Reading ${name}…`;
  try {
    if (!files.length) throw new Error(`${name} holds no frames (${data.frameSuffixes.join(", ")}).`);
    if (files.reduce((sum, file) => sum + file.size, 0) > data.maxUpload) {
      throw new Error(`${name} is larger than the limit, ${data.limit}.`);
    }
    await (video.uploaded = upload(files));
  } catch (error) {
    if (video !== current) return;
    show(reserve);
    byId("video-error").textContent = `Error: ${error.message}`;
    if (reserve) play(reserve);
    return;
  }
  if (video !== current) return;
  discard(reserve);
  Object.assign(video, { isAccepted: true, reserve: null });
  byId("question").focus({ preventScroll: true });
  play(video);
}

function discard(video) {
  video?.leaving.abort();
  video?.uploaded?.then(({ video_id }) => fetch(`api/videos/${video_id}`, { method: "DELETE", keepalive: true })).catch(() => {});
}

function copyOf(files) {
  const copy = new DataTransfer();
  for (const file of files) copy.items.add(file);
  return copy.files;
}

/** Clear the page of one video, with its span and side files, and give it to another, if any. */
function show(video) {
  for (const input of current ? form.querySelectorAll("#start, #end, [type=file]") : []) {
    const property = input.type === "file" ? "files" : "value";
    current.inputs.set(input, input.type === "file" ? copyOf(input.files) : input.value);
    input.value = "";
    if (video?.inputs.has(input)) input[property] = video.inputs.get(input);
  }
  current = video;
  filmSpan = null;
  URL.revokeObjectURL(player.src);
  player.removeAttribute("src");
  player.load();
  player.hidden = byId("film").hidden = true;
  for (const id of ["film-frames", "video-status", "video-error", "form-error", "announcer"]) byId(id).replaceChildren();
  byId("answers").replaceChildren(...(video?.answers ?? []));
  byId("subject").textContent = video ? `Questions about ${video.name}` : "Questions";
  showWhatIsInUse();
}

function loads(source) {
  return new Promise((resolve) => {
    player.onloadeddata = () => resolve(true);
    player.onerror = () => resolve(false);
    player.src = source;
  });
}

/** The file itself where the browser reads it as we do, and else the server's copy. */
async function play(video) {
  const { video_id, duration, first_timestamp } = await video.uploaded;
  if (video !== current) return;
  if (duration <= SHORT_SECONDS) showFilm(video, []);
  const about = `${video.name}, ${clock(duration)}`;
  const say = (text) => (byId("video-status").textContent = text);
  const playCopy = async () => {
    say(`${about}. Converting it for this browser; you can ask already.`);
    const position = player.currentTime;
    URL.revokeObjectURL(player.src);
    const plays = await loads(`api/videos/${video_id}/playable.mp4`);
    if (video !== current) return;
    player.currentTime = position;
    player.hidden = !plays;
    say(`${about}. ${plays ? "This is a converted copy, without sound." : "It cannot be played here; you can still ask."}`);
  };
  player.setAttribute("aria-label", video.name);
  const startsAtZero = Math.abs(first_timestamp) < INTO_FRAME; // browsers differ in where they count from
  const plays = video.files.length === 1 && startsAtZero && (await loads(URL.createObjectURL(video.files[0])));
  if (video !== current) return;
  if (!plays || !player.videoWidth || !(Math.abs(player.duration - duration) <= SAME_LENGTH)) return playCopy();
  player.onerror = playCopy; // some faults show only on the way
  player.hidden = false;
  say(about);
}

/** The frames that the run reads of a span, given as fields. Asking for them also has its features made. */
async function showFilm(video, span) {
  const key = JSON.stringify(span);
  if (filmSpan === key) return;
  filmSpan = key;
  const frames = await askAbout(video, "api/frames", span).catch(() => null); // a question will show the cause
  if (video !== current || filmSpan !== key || !frames) return;
  byId("film-title").textContent = `Sampled frames${span.length ? `, ${describeSpan(span)}` : ""}`;
  byId("film-frames").replaceChildren(frameList(frames));
  byId("film").hidden = false;
}

function frameList(frames, evidence, bars) {
  const items = frames.map(({ time, picture }, number) => {
    const button = element(
      "button",
      { type: "button", click: () => seek(time, button) },
      element("img", { src: picture, alt: "Go to the frame at" }),
      element("span", {}, clock(time)),
      ...(evidence ? effect(evidence[number], bars[number]) : []),
    );
    return element("li", {}, button);
  });
  return element("ul", { class: "frames" }, ...items);
}

function effect(value, length) {
  const bar = element("span", { class: value > 0 ? "for" : "against", style: `width: ${50 * Math.abs(length)}%` });
  const figure = value.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2, signDisplay: "exceptZero" });
  return [element("span", { class: "effect" }, bar), element("span", { class: "unseen" }, "evidence"), element("span", { class: "figure" }, figure)];
}

function seek(time, button) {
  document.querySelector(".frames [aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  player.pause();
  player.currentTime = time + INTO_FRAME;
  player.scrollIntoView({ block: "nearest" });
}

// Questions and answers

const givenOptions = () => byId("options").value.split("\n").map((line) => line.trim()).filter(Boolean);
const givenSpan = () => ["start", "end"].map((side) => [side, byId(side).value.trim()]).filter(([, time]) => time);

function describeSpan(span) {
  const { start, end } = Object.fromEntries(span);
  return `from ${start ?? "the start"} to ${end ?? "the end"}`;
}

/** They hold for the next question too, also while their fields are folded away. */
function showWhatIsInUse() {
  const [options, span] = [givenOptions(), givenSpan()];
  const parts = [options.length && `${options.length} option${options.length > 1 ? "s" : ""}`, span.length && describeSpan(span)].filter(Boolean);
  byId("in-use").textContent = parts.length ? `: ${parts.join(", ")}` : "";
}

async function ask(event) {
  event.preventDefault();
  const video = current;
  const question = byId("question").value.trim();
  byId("form-error").textContent = video ? "" : "Error: choose a video first.";
  if (!video || !question) return;
  const [options, span] = [givenOptions(), givenSpan()];
  const files = [...new FormData(form)].filter(([, file]) => file.name);
  const fields = [["question", question], ...options.map((option) => ["option", option]), ...span, ...files];
  const about = [video.name, span.length && describeSpan(span), ...files.map(([, file]) => `with ${file.name}`)];
  const waiting = element("p", { class: "quiet" }, "Answering…");
  const item = element(
    "li",
    {},
    element("p", { class: "question", dir: "auto" }, question),
    element("p", { class: "quiet small about" }, about.filter(Boolean).join(", ")),
    waiting,
  );
  video.answers.unshift(item);
  byId("answers").prepend(item);
  byId("question").select();
  try {
    const [answer] = await askAbout(video, "api/ask", fields);
    waiting.replaceWith(...describeAnswer(answer, options), explanationOnDemand(video, fields));
    if (video !== current) return;
    byId("announcer").textContent = `${question} ${answer.answer}, confidence ${percent(answer.confidence)}`;
    showFilm(video, span);
  } catch (error) {
    waiting.replaceWith(errorLine(error));
  }
}

const errorLine = (error) => element("p", { class: "error", role: "alert" }, `Error: ${error.message}`);

function describeAnswer({ answer, confidence, candidates, lacking, shortened }, options) {
  const others = candidates.slice(1).map((other) => `${other.answer} ${percent(other.confidence)}`);
  const inputs = lacking.map((name) => name.split(" (")[0]);
  const meaning = options.length && !data.calibratesOptions ? "among these options" : "confident";
  const asides = [
    others.length && `${options.length ? "Other options" : "Next"}: ${others.join(", ")}`,
    inputs.length && `This run was trained with ${inputs.join(" and ")}; none given.`,
    shortened && "The input was too long for this run, so the model read only a part of it.",
  ];
  return [
    element("p", { class: "answer" }, element("b", { dir: "auto" }, answer || "(nothing)"), ` ${percent(confidence)} ${meaning}`),
    ...asides.filter(Boolean).map((aside) => element("p", { class: "quiet small" }, aside)),
  ];
}

function explanationOnDemand(video, fields) {
  const body = element("div");
  let isAskedFor = false;
  const details = element("details", {}, element("summary", {}, "Evidence"), body);
  details.addEventListener("toggle", async () => {
    if (!details.open || isAskedFor) return;
    isAskedFor = true;
    body.replaceChildren(element("p", { class: "quiet", role: "status" }, "Measuring…"));
    try {
      const explanation = await askAbout(video, "api/explain", fields);
      body.replaceChildren(...describeEvidence(explanation), ...describeSteps(explanation));
    } catch (error) {
      isAskedFor = false;
      body.replaceChildren(errorLine(error));
    }
  });
  return details;
}

function describeEvidence({ answer, frames, evidence, bars }) {
  const note = (text) => element("p", { class: "quiet small" }, text);
  if (!evidence) return [note("This run cannot say what each frame adds to this answer.")];
  const meaning = `What each frame adds to the log-odds of “${answer.answer}”, against the video's mean frame.`;
  const isEven = bars.every((length) => Math.abs(length) < 0.1);
  return [note(`${meaning}${isEven ? " No frame matters more than the others." : ""}`), frameList(frames, evidence, bars)];
}

function describeSteps({ answers, probabilities }) {
  if (!answers.length) return [];
  const traced = answers.slice(0, TRACED);
  const series = traced.map((_, place) => probabilities.map((step, number) => [number, step[place]]));
  const ends = traced.map((text, place) => `${text} ${percent(probabilities.at(-1)[place])}`);
  const description = `Confidence at each of ${probabilities.length - 1} steps, ending at ${ends.join(", ")}`;
  const key = (text, place) => element("li", {}, element("i", { style: `background: var(--series-${place})` }), text);
  return [
    element("h3", {}, "Denoising steps"),
    lineChart({ series, xLabel: "step (0 is the random start)", description, format: percent, fromZero: true }),
    element("ul", { class: "legend small" }, ...ends.map(key)),
  ];
}

// Choosing and dropping

async function framesIn(folder) {
  const reader = folder.createReader();
  const entries = [];
  for (let more; (more = await new Promise((...ends) => reader.readEntries(...ends))).length; ) entries.push(...more);
  const isFrame = ({ isFile, name }) => isFile && name[0] !== "." && data.frameSuffixes.some((end) => name.toLowerCase().endsWith(end));
  return Promise.all(entries.filter(isFrame).map((entry) => new Promise((...ends) => entry.file(...ends))));
}

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
const isForSideFile = (event) => event.target.matches?.("form [type=file]");

document.addEventListener("dragover", (event) => {
  if (!hasFiles(event) || isForSideFile(event)) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", async (event) => {
  document.body.classList.remove("dragging");
  if (!hasFiles(event) || isForSideFile(event)) return;
  event.preventDefault();
  const { items, files } = event.dataTransfer;
  const entry = items.length === 1 && items[0].webkitGetAsEntry();
  if (entry?.isDirectory) openVideo(await framesIn(entry), entry.name);
  else openVideo([...files]);
});

byId("choose").addEventListener("click", () => byId("video").click());
byId("video").addEventListener("change", ({ target }) => {
  openVideo([...target.files]);
  target.value = ""; // so that choosing the same file again counts
});
for (const side of ["start", "end"]) {
  byId(`${side}-here`).addEventListener("click", () => {
    byId(side).value = clock(player.currentTime);
    showWhatIsInUse();
  });
}
byId("film").open = getComputedStyle(byId("watch")).position === "sticky"; // in one column, it would push the question away
form.addEventListener("input", showWhatIsInUse);
form.addEventListener("submit", ask);
window.addEventListener("pagehide", () => {
  for (const video of [current, current?.reserve]) discard(video);
  show(null);
});
showWhatIsInUse();
