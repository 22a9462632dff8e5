import { byId, element, percent, request, requestJson, showProblem } from "./shared.js";

const UNGRADABLE = -1;
const history = []; // for each saved step, the screen before it and the changes that take it back
let state;
let task = { mode: "loading", images: [] };
let chosen = 0;
let zoom = 1;
let steps = Promise.resolve();

const address = (id, size) => `image/${id}?size=${size}&white=${state.white_level}`;
const shownRank = (image) => image.rank ?? image.suggestion;
const gradeName = (rank) => (rank === UNGRADABLE ? "Cannot be graded" : state.grades[rank].name);

// Steps run one after the other, so that a quick second key meets the image that follows the first.
function step(work) {
  steps = steps
    .then(() => showProblem(""))
    .then(work)
    .catch((error) => showProblem(error.message));
}

async function save(changes) {
  const [screen, place] = [structuredClone(task), chosen];
  const sent = changes.map(({ image, rank, how }) => ({ id: image.id, rank, how, was: image.rank }));
  const { conflicts } = await requestJson("labels", sent);
  const saved = changes.filter(({ image }) => !conflicts.includes(image.id));
  const reverse = saved.map(({ image, rank }) => ({ id: image.id, rank: image.rank, how: image.how, was: rank }));
  history.push({ screen, place, reverse });
  for (const { image, rank, how } of saved) Object.assign(image, { rank, how });
  if (conflicts.length) showProblem(`${conflicts.length} of these had been labelled elsewhere meanwhile. Those labels were kept.`);
  refresh();
}

async function advance() {
  const rest = task.mode === "sheet" ? [] : task.images.slice(1);
  task = rest.length ? { ...task, images: rest } : await requestJson("next");
  task.isNew = true;
  chosen = 0;
  byId("stage").scrollTop = 0;
  draw();
}

async function grade(rank) {
  const image = task.images[chosen];
  if (!image) return;
  const how = { single: "blind", review: "reviewed", sheet: rank === image.suggestion ? "accepted" : "corrected" }[task.mode];
  await save([{ image, rank, how }]);
  return task.mode === "sheet" ? draw() : advance();
}

async function accept() {
  if (task.mode === "review") return grade(task.images[0].rank);
  if (task.mode !== "sheet") return;
  if (!task.isSeen) return byId("stage").scrollBy(0, 0.85 * byId("stage").clientHeight);
  const open = task.images.filter((image) => image.rank === null);
  await save(open.map((image) => ({ image, rank: image.suggestion, how: "accepted" })));
  await advance();
}

async function skip() {
  if (!task.images.length) return;
  await request("skip", [task.images[chosen].id]);
  history.push({ screen: structuredClone(task), place: chosen, reverse: [] });
  if (task.mode !== "sheet" || task.images.length === 1) return advance();
  task.images.splice(chosen, 1);
  chosen = Math.min(chosen, task.images.length - 1);
  draw();
}

async function undo() {
  const last = history.at(-1);
  if (!last) return;
  const { conflicts } = await requestJson("labels", last.reverse);
  if (conflicts.length) showProblem(`${conflicts.length} of these were changed elsewhere meanwhile. Those labels were kept.`);
  history.pop();
  [task, chosen] = [last.screen, last.place];
  draw();
  refresh();
}

function choose(place) {
  chosen = place;
  for (const tile of document.querySelectorAll(".tile")) {
    tile.classList.toggle("chosen", tile.place === place);
    tile.tabIndex = tile.place === place ? 0 : -1;
    if (tile.place === place) tile.focus();
  }
}

function move(key) {
  const tiles = [...document.querySelectorAll(".tile")];
  const here = tiles.findIndex((tile) => tile.place === chosen);
  const sign = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  let next = tiles[here + sign];
  if (here >= 0 && (key === "ArrowUp" || key === "ArrowDown")) {
    const { offsetTop: top, offsetLeft: left } = tiles[here];
    const distance = (tile) => 1000 * Math.abs(tile.offsetTop - top) + Math.abs(tile.offsetLeft - left);
    next = tiles.filter((tile) => sign * (tile.offsetTop - top) > 0).sort((a, b) => distance(a) - distance(b))[0];
  }
  if (next) choose(next.place);
}

function tile(image, place) {
  const picture = element("img", { src: address(image.id, "small"), alt: image.name });
  picture.onload = () => {
    if (place) return;
    const aspect = Math.min(2, Math.max(0.75, picture.naturalWidth / picture.naturalHeight));
    byId("stage").style.setProperty("--aspect", aspect);
    byId("stage").classList.toggle("wide", aspect > 1.4);
    if (task.isNew) task.isSeen = task.isNew = false; // the tiles have only now got their size
    drawAccept();
  };
  const handlers = { onclick: () => choose(place), ondblclick: toggleLens };
  const mark = image.rank !== null && element("span", {}, "yours");
  return element("button", { className: "tile", title: image.name, place, ...handlers }, picture, mark);
}

function sheet() {
  const tiles = task.images.map(tile);
  return [...state.grades.keys(), UNGRADABLE].flatMap((rank) => {
    const own = tiles.filter(({ place }) => shownRank(task.images[place]) === rank);
    const title = element("h2", {}, element("kbd", {}, state.grades[rank]?.key ?? "X"), " ", gradeName(rank));
    return own.length ? element("section", { className: "band" }, title, element("div", { className: "tiles" }, own)) : [];
  });
}

function single() {
  const [image, ...later] = task.images;
  for (const { id } of later.slice(0, 3)) new Image().src = address(id, "large");
  const picture = element("img", { src: address(image.id, "large"), alt: image.name, onclick: toggleLens });
  picture.onerror = () =>
    request(picture.src).catch((error) =>
      picture.replaceWith(element("p", { className: "card warning" }, `${image.name} cannot be shown: ${error.message}. Skip it.`)),
    );
  return [picture];
}

function done() {
  const text = `Everything is saved in ${state.table}. Stop the command with Ctrl-C, and train with:`;
  return [element("div", { className: "card" }, element("h2", {}, "No images are left"), element("p", {}, text), element("pre", {}, state.command))];
}

function hint() {
  const [image] = task.images;
  if (task.mode === "sheet") {
    return "These are suggestions, sorted by score. Pick a wrong one by tap or arrow key, and give it its grade. Then accept the rest.";
  }
  if (task.mode === "review") {
    const label = gradeName(image.rank ?? UNGRADABLE);
    const chance = image.chance === null ? "" : ` It gives ${label} a chance of ${percent(image.chance)}.`;
    return `${image.name} is labelled ${label}, and the model says ${image.prediction}.${chance} Keep the label, or give another.`;
  }
  if (task.mode === "done") return "";
  return state.has_suggestions
    ? "Grade this image without a suggestion. Such labels keep the model's score honest."
    : "Choose this image's grade. Suggestions begin after about 25 labels of at least two grades.";
}

// Nothing is accepted unseen, so on a small screen the button first scrolls through the screenful.
function drawAccept() {
  const { scrollTop, clientHeight, scrollHeight } = byId("stage");
  task.isSeen ||= scrollTop + clientHeight > scrollHeight - 40;
  byId("accept").firstChild.textContent = task.mode === "review" ? "Keep " : task.isSeen ? "Accept " : "More ";
}

function draw() {
  const { scrollTop } = byId("stage");
  byId("stage").replaceChildren(...{ sheet, single, review: single, done }[task.mode]());
  byId("stage").scrollTop = scrollTop;
  byId("hint").textContent = hint();
  if (task.mode === "review") document.title = document.querySelector("h1").textContent = "Check doubted labels";
  byId("accept").hidden = !["sheet", "review"].includes(task.mode);
  drawAccept();
  byId("undo").disabled = !history.length;
  for (const id of ["zoom", "skip", "ungradable"]) byId(id).disabled = !task.images.length;
  byId("lens").close();
  byId("stage").focus();
  choose(chosen);
}

function drawState(before) {
  const { counts, score, grades } = state;
  Object.assign(byId("progress"), { max: counts.all, value: counts.all - counts.open });
  byId("counts").textContent = `${(counts.all - counts.open).toLocaleString()} of ${counts.all.toLocaleString()} done, saved in ${state.table}`;
  const interval = score?.ci ? ` (${score.ci.map((limit) => limit.toFixed(2)).join(" to ")})` : "";
  const scored = score && `On ${score.n} blind labels: error ${score.mae.toFixed(2)}${interval}, ${percent(score.accuracy)} exact`;
  byId("score").textContent = [scored, state.status].filter(Boolean).join(". ");
  byId("trend").textContent = score?.trend ?? "";
  byId("notes").replaceChildren(...state.notes.map((note) => element("p", {}, note)));
  byId("notes").parentElement.hidden = !state.notes.length;
  if (JSON.stringify(grades) === JSON.stringify(before?.grades)) return;
  const buttons = grades.map(({ name, key, examples }, rank) => {
    const pictures = examples.map((id) => element("img", { src: address(id, "small"), alt: "" }));
    return element(
      "button",
      { onclick: () => step(() => grade(rank)) },
      element("span", {}, element("kbd", {}, key.toUpperCase()), " ", element("b", {}, name)),
      element("span", { className: "examples" }, pictures.length ? pictures : element("span", { className: "none" }, "Your examples will appear here")),
    );
  });
  byId("grades").replaceChildren(...buttons);
}

async function refresh() {
  const [fresh, before] = [await requestJson("state").catch(() => state), state];
  state = fresh;
  if (state) drawState(before);
}

function magnify(factor) {
  const pane = byId("pane");
  const middle = [(pane.scrollLeft + pane.clientWidth / 2) / zoom, (pane.scrollTop + pane.clientHeight / 2) / zoom];
  zoom = Math.min(16, Math.max(1, zoom * factor));
  pane.style.setProperty("--zoom", zoom);
  pane.scrollTo(middle[0] * zoom - pane.clientWidth / 2, middle[1] * zoom - pane.clientHeight / 2);
}

function toggleLens() {
  const image = task.images[chosen];
  if (byId("lens").open || !image) return byId("lens").close();
  byId("pane").replaceChildren(element("img", { src: address(image.id, "full"), alt: image.name }));
  byId("lens").showModal();
  zoom = 1;
  magnify(1);
}

const actions = { accept, skip, undo, zoom: toggleLens, close: toggleLens, ungradable: () => grade(UNGRADABLE) };
Object.assign(actions, { closer: () => magnify(2), farther: () => magnify(0.5) });
const shortcuts = { enter: "accept", s: "skip", u: "undo", z: "zoom", x: "ungradable", "+": "closer", "=": "closer", "-": "farther" };
for (const [id, action] of Object.entries(actions)) byId(id).onclick = () => step(action);

byId("stage").onscroll = drawAccept;
addEventListener("resize", drawAccept);
addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  const rank = state?.grades.findIndex((each) => each.key === key) ?? -1;
  const isOnControl = key === "enter" && event.target.matches("button:not(.tile), summary");
  if (event.ctrlKey || event.metaKey || event.altKey || isOnControl) return;
  const moves = key.startsWith("arrow") && task.mode === "sheet" && !byId("lens").open;
  const action = moves ? () => move(event.key) : rank >= 0 ? () => grade(rank) : actions[shortcuts[key]];
  if (!action) return;
  event.preventDefault();
  if (moves || !event.repeat) step(action); // a key that is held down must not label images unseen
});

step(async () => {
  state = await requestJson("state");
  drawState();
  await advance();
  setInterval(refresh, 1500);
});
