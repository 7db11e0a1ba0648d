const PAGE = 50; // predictions shown at a time
const SEARCHED = ["question", "answers", "prediction", "options", "video", "id"];
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}\p{sc=Hangul}]/u;
const WORD_CHARACTER = "[\\p{L}\\p{N}]";

const count = (number) => number.toLocaleString("en");
const setting = (id) => byId(id)?.value ?? "";

const columns = { ...data.plain };
for (const [name, { distinct, places }] of Object.entries(data.repeating)) {
  columns[name] = places.map((place) => distinct[place]);
}
const everyRow = [...columns.id.keys()];

let confusion = null; // the answer and prediction of the row that was chosen in that table
let found = [];

// Finding

const folded = (text) => text.toLowerCase().normalize("NFC");
const searchable = {};

/** For each row, the text of one column or, without a name, of all. */
function textsIn(name) {
  const names = name ? [name] : SEARCHED;
  return (searchable[name] ??= everyRow.map((row) => folded(names.flatMap((own) => columns[own][row] ?? []).join("\n"))));
}

/** Whole words, so that "man" does not find "woman". A star stands for the rest of a word. */
function patternOf(term) {
  const escaped = term.split("*").map((part) => part.replace(/[\\^$.+?()[\]{}|/]/g, "\\$&"));
  const isBound = (character) => new RegExp(WORD_CHARACTER, "u").test(character) && !UNSPACED.test(character);
  const spaced = `[${WORD_CHARACTER}--${UNSPACED.source}]`;
  const characters = [...term];
  const before = isBound(characters[0]) ? `(?<!${spaced})` : "";
  const after = isBound(characters.at(-1)) ? `(?!${spaced})` : "";
  return new RegExp(before + escaped.join(`${WORD_CHARACTER}*`) + after, "v");
}

function wordTests() {
  const terms = [...folded(setting("words")).matchAll(/["“”]([^"“”]*)["“”]?|[^\s,"“”]+/g)].map(([word, phrase]) => phrase ?? word);
  return terms.map((term) => term.trim().replace(/\*+/g, "*")).filter(Boolean).map((term) => {
    const [texts, pattern, start] = [textsIn(setting("place")), patternOf(term), term.split("*")[0]];
    return (row) => texts[row].includes(start) && pattern.test(texts[row]); // the first is far faster
  });
}

/** The confidence as the list shows it, so that what is shown as 50% is both from 50 and to 50. */
const shownPercent = (row) => Math.round(1000 * columns.confidence[row]) / 10;

function tests() {
  const [type, level, verdict, least, most] = ["type", "level", "verdict", "least", "most"].map(setting);
  const isSure = (row) => columns.confidence[row] !== null;
  return [
    type && ((row) => columns.type[row].includes(type)),
    level && ((row) => columns.level[row].includes(level)),
    verdict === "right" && ((row) => columns.correct[row]),
    verdict === "wrong" && ((row) => !columns.correct[row]),
    verdict === "none" && ((row) => columns.prediction[row] === null),
    least && ((row) => isSure(row) && shownPercent(row) >= Number(least)),
    most && ((row) => isSure(row) && shownPercent(row) <= Number(most)),
    confusion && ((row) => !columns.correct[row] && columns.answers[row][0] === confusion.answer && columns.prediction[row] === confusion.prediction),
    ...wordTests(),
  ].filter(Boolean);
}

function update() {
  const all = tests();
  found = everyRow.filter((row) => all.every((test) => test(row)));
  const direction = { rising: 1, falling: -1 }[setting("order")];
  if (direction) {
    const key = (row) => (columns.confidence[row] === null ? 2 : direction * columns.confidence[row]); // those without come last
    found.sort((one, other) => key(one) - key(other));
  }
  byId("list").replaceChildren();
  showMore();
}

// Showing

function showPredictions(chosenConfusion) {
  confusion = chosenConfusion;
  update();
  byId("predictions").focus({ preventScroll: true });
  byId("predictions").scrollIntoView();
}

/** In words, since a printed page has no form. */
function describeFilters() {
  const chosen = (id) => setting(id) && byId(id).selectedOptions[0].text;
  return [
    setting("words").trim() && `with ${setting("words").trim()}${setting("place") && ` in ${chosen("place")}`}`,
    setting("type") && `of the type ${setting("type")}`,
    setting("level") && `of the level ${setting("level")}`,
    chosen("verdict"),
    (setting("least") || setting("most")) && `confidence from ${setting("least") || 0}% to ${setting("most") || 100}%`,
    confusion && `“${confusion.answer}” taken for “${confusion.prediction}”`,
  ].filter(Boolean);
}

function showMore() {
  const list = byId("list");
  const added = found.slice(list.children.length, list.children.length + PAGE).map(describeRow);
  list.append(...added);
  const filters = describeFilters();
  const right = found.filter((row) => columns.correct[row]).length;
  const sentences = [
    filters.length ? `${count(found.length)} of ${count(everyRow.length)} questions: ${filters.join("; ")}.` : `All ${count(found.length)} questions.`,
    found.length && `${count(right)} right (${((100 * right) / found.length).toFixed(1)}%).`,
    list.children.length < found.length && `The first ${count(list.children.length)} are shown.`,
  ];
  const release = element("button", { type: "button", click: () => showPredictions(null) }, "Any answers");
  byId("found").replaceChildren(sentences.filter(Boolean).join(" "), ...(confusion ? [release] : []));
  byId("more").hidden = list.children.length === found.length;
  return added;
}

function describeRow(row) {
  const { id, question, confidence, correct, video, span, options, answers, prediction, type, level, strip } =
    Object.fromEntries(Object.entries(columns).map(([name, values]) => [name, values[row]]));
  const [picture, absence] = strip;
  const verdict = prediction === null ? "No prediction" : correct ? "Right: " : "Wrong: ";
  const expected = answers.flatMap((answer, place) => [place ? " or " : "; the answer is ", element("b", {}, answer)]);
  const stretch = span && `${span[0]} s to ${span[1] === null ? "the end" : `${span[1]} s`}`;
  const text = element(
    "div",
    {},
    element("p", { class: "question", dir: "auto" }, question),
    options.length > 0 && element("p", { class: "quiet small" }, options.join(" | ")),
    element(
      "p",
      { class: "result" },
      element("span", { class: correct ? "right" : "wrong" }, verdict, element("b", {}, prediction)),
      confidence !== null && ` at ${shownPercent(row)}%`,
      ...(correct && answers.length === 1 ? [] : expected),
    ),
    element("p", { class: "quiet small about" }, [video, stretch, `id ${id}`, ...type, ...level].filter(Boolean).join(" · ")),
  );
  if (!picture) return element("li", {}, text, hasPictures && element("p", { class: "quiet small" }, `No frames: ${absence}.`));
  const image = element("img", { src: picture, alt: `Enlarge ${data.frames} frames of ${video}` });
  return element("li", {}, text, element("button", { type: "button", class: "strip", click: () => enlarge(image, video, question) }, image));
}

function enlarge(strip, video, question) {
  const ratio = `${strip.naturalWidth / data.frames} / ${strip.naturalHeight}`;
  const frames = Array.from({ length: data.frames }, (_, number) => {
    const style = `aspect-ratio: ${ratio}; object-position: ${(100 * number) / (data.frames - 1)}% 0`;
    return element("img", { src: strip.src, style, alt: `Frame ${number + 1} of ${data.frames}` });
  });
  byId("enlarged-title").textContent = `${question} (${video}, in order)`;
  byId("enlarged-frames").replaceChildren(...frames);
  byId("enlarged").showModal();
}

function describePictures() {
  const rowsByCause = new Map();
  for (const [, absence] of columns.strip) if (absence) rowsByCause.set(absence, (rowsByCause.get(absence) ?? 0) + 1);
  const whose = (rows) => (rows === everyRow.length ? "The report has" : `${count(rows)} of the questions ${rows > 1 ? "have" : "has"}`);
  return [...rowsByCause].map(([cause, rows]) => `${whose(rows)} no frames: ${cause}.`).join(" ");
}

function curve(key, title) {
  const points = data.history.filter((entry) => entry[key] !== null).map((entry) => [entry.epoch, entry[key]]);
  if (!points.length) return null;
  const format = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4, notation: "compact" });
  const description = `${title} by epoch: ${points.map(([epoch, value]) => `${epoch}: ${format(value)}`).join(", ")}`;
  const chart = lineChart({ series: [points], xLabel: `epoch; ${data.kept} was kept`, description, format, ringed: data.kept });
  return element("figure", {}, element("figcaption", {}, title), chart);
}

// Setting up

const hasPictures = data.repeating.strip.distinct.some(([picture]) => picture);
byId("list").classList.toggle("pictured", hasPictures);
byId("pictures").textContent = describePictures();
byId("curves")?.append(...[curve("loss", "Training loss"), curve("val", "Score on val")].filter(Boolean));

for (const field of ["type", "level"]) {
  for (const { dataset } of document.querySelectorAll(`tr[data-${field}]`)) byId(field).add(new Option(dataset[field], dataset[field]));
}
for (const line of document.querySelectorAll("tr[data-type], tr[data-level], tr[data-answer]")) {
  line.addEventListener("click", () => {
    byId("filters").reset(); // so that the list has as many questions as the row says
    const { type, level, answer, prediction } = line.dataset;
    if (type) byId("type").value = type;
    else if (level) byId("level").value = level;
    showPredictions(type || level ? null : { answer, prediction });
  });
}
byId("filters").addEventListener("input", update);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("reset", () => {
  confusion = null;
  setTimeout(update); // the fields are emptied only after this event
});
byId("more").addEventListener("click", () => filled(showMore()[0], { tabindex: -1 }, []).focus());
byId("enlarged").addEventListener("click", ({ target }) => target === byId("enlarged") && target.close());
window.addEventListener("beforeprint", () => byId("settings")?.setAttribute("open", ""));
window.addEventListener("pageshow", update); // a browser may have filled in the form again
update();
