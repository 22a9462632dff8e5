import { byId, element, percent, request, requestJson, showProblem } from "./shared.js";

const FILES_AT_ONCE = 4;
const MOST_NAMED_BARS = 12;
const rows = [];
let model;
let cases = 0;
let uploads = Promise.resolve();

function bars(target, cell) {
  const [lower, upper] = ["lower", "upper"].map((name) => target.ranks.indexOf(cell(name)));
  const shares = target.ranks.map((rank, place) => cell(target.columns[place]));
  const isFew = shares.length <= MOST_NAMED_BARS;
  const every = isFew ? 1 : Math.ceil(shares.length / 6);
  const columns = target.ranks.map((rank, place) => {
    const bar = element("i");
    bar.style.height = `${(2.4 * shares[place]) / Math.max(...shares)}rem`;
    const className = lower < 0 || (lower <= place && place <= upper) ? "inside" : "";
    const top = element("div", {}, isFew && percent(shares[place]), bar);
    const name = element("span", {}, place % every ? "\u00a0" : String(rank));
    return element("div", { className, title: `${rank}: ${percent(shares[place])}` }, top, name);
  });
  return element("div", { className: isFew ? "bars" : "bars many" }, columns);
}

function answer(target, row) {
  const cell = (name) => row[target.name ? `${target.name}_${name}` : name];
  const [lower, upper, decision] = ["lower", "upper", "decision"].map(cell);
  const span = lower === upper ? `${lower} only` : `${lower} to ${upper}`;
  return element(
    "div",
    { className: "answer" },
    element(
      "div",
      { className: "row" },
      target.name && element("b", {}, target.name),
      element("span", { className: "grade" }, String(cell("prediction"))),
      decision && element("span", { className: `decision ${decision}` }, `${target.at_least} or higher: ${decision}`),
    ),
    lower !== null && element("p", { className: "quiet" }, `${percent(model.level)} interval: ${span}`),
    cell("deciding_image") && element("p", { className: "quiet" }, `Set by ${cell("deciding_image")}`),
    bars(target, cell),
  );
}

function card(row, pictures) {
  const title = element("h2", {}, row.images > 1 ? `${row.path} and ${row.images - 1} more` : row.path);
  if (row.error) {
    return element("article", { className: "card" }, title, element("p", { className: "warning" }, `Not graded: ${row.error}`));
  }
  const figure = (src, caption) =>
    element("figure", {}, element("img", { src, alt: "" }), element("figcaption", { className: "quiet" }, caption));
  const maps = Object.entries(pictures.heatmaps).map(([name, src]) => figure(src, `Red raises ${name || "the grade"}`));
  return element(
    "article",
    { className: "card" },
    title,
    element("div", { className: "pictures" }, figure(pictures.image, "As the model sees it"), maps),
    row.unfamiliar && element("p", { className: "warning" }, "This is unlike the training images. Do not rely on its grade."),
    model.targets.map((target) => answer(target, row)),
  );
}

function showCount() {
  const failed = rows.filter((row) => row.error).length;
  const counts = `${rows.length - failed} graded${failed ? `, ${failed} not graded` : ""}.`;
  byId("status").textContent = rows.length ? counts : "No images yet. Their grades will appear here.";
  byId("download").hidden = byId("clear").hidden = !rows.length;
}

async function send(files, caseName) {
  if (files.reduce((total, file) => total + file.size, 0) > model.most_bytes) {
    throw new Error(`${files[0].name} was not sent: the limit is ${model.most_bytes / 1e6} MB at a time.`);
  }
  const form = new FormData();
  for (const file of files) {
    form.append("files", file);
    if (caseName) form.append("cases", caseName);
  }
  return requestJson("predict?probabilities=true&pictures=true", form);
}

async function grade(files) {
  const caseName = model.combine && byId("one-case").checked && `case ${++cases}`;
  const isLarge = files.some((file) => file.size > model.most_bytes / FILES_AT_ONCE);
  const atOnce = caseName ? files.length : isLarge ? 1 : FILES_AT_ONCE;
  const older = byId("results").firstChild;
  showProblem("");
  for (let start = 0; start < files.length; start += atOnce) {
    byId("status").textContent = `Grading image ${start + 1} of ${files.length}\u2026`;
    const some = files.slice(start, start + atOnce);
    const found = await send(some, caseName).catch(({ message }) => some.map(({ name }) => ({ path: name, error: message })));
    for (const { pictures, ...row } of found) {
      rows.push(row);
      byId("results").insertBefore(card(row, pictures), older?.isConnected ? older : null);
    }
  }
  showCount();
}

function take(list) {
  const files = [...list];
  if (model && files.length) uploads = uploads.then(() => grade(files));
}

async function download() {
  const href = URL.createObjectURL(await (await request("table", rows)).blob());
  element("a", { href, download: "grades.csv" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 10000);
}

for (const [button, input] of [["choose", "files"], ["shoot", "camera"]]) {
  byId(button).onclick = () => byId(input).click();
  byId(input).onchange = ({ target }) => {
    take(target.files);
    target.value = "";
  };
}
for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    event.preventDefault();
    document.body.classList.toggle("dragging", name === "dragover");
    if (name === "drop") take(event.dataTransfer.files);
  });
}
byId("download").onclick = () => download().catch((error) => showProblem(error.message));
byId("clear").onclick = () => {
  rows.length = 0;
  byId("results").replaceChildren();
  showCount();
};

try {
  model = await requestJson("model");
  const scales = model.targets.map(({ name, ranks }) => `${name || "grades"} from ${ranks[0]} to ${ranks.at(-1)}`);
  byId("scale").textContent = `This model gives ${scales.join("; ")}.`;
  byId("notes").append(...model.notes.map((note) => element("p", { className: "warning" }, note)));
  byId("case-choice").hidden = !model.combine;
  byId("choose").disabled = byId("shoot").disabled = false;
} catch (error) {
  showProblem(error.message);
}
