// Steps, filters, comments, charts and keys. The pages work without this.
"use strict";

const TYPING_MS = 200, TOLD_MS = 4000;
let typing, isTouch, saving;
const withoutHash = () => location.href.split("#")[0];
let shownUrl = withoutHash();

function visit(url, isSmallStep) {
  history[isSmallStep ? "replaceState" : "pushState"](null, "", url);
  shownUrl = withoutHash();
}

// The list of steps is one stop for Tab. The arrow keys move within it.
function oneStop() {
  const steps = all("#waterfall [data-item]"), stop = steps.find((one) => one.ariaCurrent && one.checkVisibility()) ?? steps[0];
  for (const one of steps) one.tabIndex = one === stop ? 0 : -1;
}

function markStep() {
  const step = byId(byId("detail")?.dataset.shows), list = byId("waterfall");
  if (!step) return;
  all("[aria-current]", list).forEach((one) => one.removeAttribute("aria-current"));
  step.setAttribute("aria-current", "true");
  for (let fold = step; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  const top = step.getBoundingClientRect().top - list.getBoundingClientRect().top;
  if (top < step.offsetHeight || top > list.clientHeight - step.offsetHeight) list.scrollBy(0, top - list.clientHeight / 2);
  oneStop();
}

// A long chat's list holds only the steps around the chosen one.
const loadStep = () => load(location.href, document.querySelector("[data-partial]") ? "#steps, #detail" : "#detail");

async function showStep(link, byKey) {
  visit(link.getAttribute("href"), byKey);
  await loadStep();
  if (!byId("detail")) return; // the chat is gone
  markStep();
  if (byKey) byId(byId("detail").dataset.shows)?.focus({ preventScroll: true });
  else if (link.id.startsWith("view-")) byId(link.id)?.focus({ preventScroll: true });
  const isBelowTheSteps = getComputedStyle(byId("detail")).position === "static";
  if (!byKey) (isBelowTheSteps ? byId("detail") : byId("detail").firstElementChild).scrollIntoView({ block: "nearest" });
  showChosenMessage();
}

// Bring the message that a band of the picture has opened into view, below its call's heading if that fits.
function showChosenMessage() {
  const message = document.querySelector("#detail [data-chosen]");
  if (!message) return;
  byId("detail").scrollBy(0, message.getBoundingClientRect().top - byId("detail").getBoundingClientRect().top - 160);
  message.scrollIntoView({ block: "nearest" });
}

// Apply the filters as they stand in the form, and `changes` too. The rest of the URL stays, apart from the page.
// A link on the screen may be older than the form, so only what it `data-sets` is taken from it.
function filter(changes = [], isSmallStep = false) {
  clearTimeout(typing);
  const url = new URL(location.href), fields = all("[data-filters] :is(input, select):not([type=hidden])");
  const given = [...fields.map((one) => [one.name, one.value]), ...changes];
  for (const name of [...given.map(([name]) => name), "page", "after", "before"]) url.searchParams.delete(name);
  for (const [name, value] of given) if (value.trim()) url.searchParams.append(name, value);
  url.pathname = new URL(document.querySelector("[data-filters]").getAttribute("action"), url).pathname;
  url.hash = "";
  // The server sends a field for each condition and then an empty one, so gaps are closed.
  const conditions = url.searchParams.getAll("where");
  fields.filter((one) => one.name === "where").forEach((one, index) => (one.value = conditions[index] ?? ""));
  if (url.href === location.href) return;
  visit(url, isSmallStep);
  load(url, "[data-region]");
}

function changesOf(control, values) {
  return new URLSearchParams(control.dataset.sets.split(" ").map((name) => [name, values.get(name) ?? ""]));
}

async function saveComment(form) {
  const { comment, previous } = form.elements, said = form.querySelector("output"), text = comment.value;
  said.textContent = "Saving…";
  try {
    const body = JSON.stringify({ comment: text, previous: previous.value });
    const response = await fetch(form.dataset.api, { method: "PUT", body }), answer = await response.json();
    const isConflict = response.status === 409;
    if (response.ok || isConflict) {
      previous.value = answer.comment;
      byId("conflict").hidden = !isConflict;
      byId("conflict").lastElementChild.textContent = answer.comment || "(They deleted it.)";
    }
    if (!response.ok) throw new Error(answer.error);
    comment.defaultValue = text;
    if (!byId("main").ariaBusy) latest++; // a refresh that is on its way has the comment from before
    byId("stored-comment")?.replaceChildren(answer.comment);
    served.delete("stored-comment");
    said.textContent = comment.value === text ? "Saved" : "";
    return true;
  } catch (error) {
    said.textContent = `Not saved: ${error.message}`;
    return false;
  }
}

// A save waits for the one before, since it names the comment that it replaces. After a refusal, it is dropped.
async function saveInTurn(form) {
  const earlier = saving ?? Promise.resolve(true);
  const mine = earlier.then((wasSaved) => wasSaved && saveComment(form));
  saving = mine;
  await mine;
  if (saving === mine) saving = null;
}

async function rate(button) {
  const body = new URLSearchParams({ up: button.value });
  const response = await fetch(button.form.action, { method: "POST", body, redirect: "manual" }).catch(() => null);
  button.form.querySelector("output").textContent = response?.type === "opaqueredirect" ? "" : "The thumb was not saved.";
  await load(location.href, "[data-region]", true);
}

async function copy(link) {
  const label = (link.dataset.copying ??= link.textContent);
  try {
    const response = await fetch(link.href), text = await response.text();
    const heading = () => new DOMParser().parseFromString(text, "text/html").querySelector("main h1")?.textContent;
    if (!response.ok) throw new Error(heading() ?? `Error ${response.status}`);
    await navigator.clipboard.writeText(text).catch(() => {
      location.assign(link.href); // to be copied by hand
      throw new Error("The browser did not allow it");
    });
    link.textContent = "Copied";
    setTimeout(() => ((link.textContent = label), delete link.dataset.copying), TOLD_MS);
  } catch (error) {
    link.textContent = `Not copied: ${error instanceof TypeError ? "The server does not answer" : error.message}`;
  }
}

function readOut(column) {
  if (!column) return;
  const chart = column.closest(".chart"), link = document.createElement("a");
  all("[data-read]", chart).forEach((one) => one.removeAttribute("data-read"));
  column.setAttribute("data-read", "");
  link.href = column.getAttribute("href");
  link.textContent = column.querySelector("title").textContent;
  link.toggleAttribute("data-step", column.matches("[data-step]"));
  chart.nextElementSibling.replaceChildren(link);
}

// In a chart of stacks, left and right go to the same source in the next call, and up and down to the next source.
function readNextBand(chart, key) {
  const stacks = all("g", chart), band = chart.querySelector("[data-read]");
  if (!band) return readOut(stacks.at(key === "ArrowLeft" ? -1 : 0).querySelector("a"));
  const by = key === "ArrowLeft" || key === "ArrowDown" ? -1 : 1;
  if (key === "ArrowUp" || key === "ArrowDown") {
    const bands = all("a", band.parentElement);
    return readOut(bands[bands.indexOf(band) + by]);
  }
  const next = stacks[stacks.indexOf(band.parentElement) + by];
  readOut(next?.querySelector(`[data-colour="${band.dataset.colour}"]`) ?? next?.querySelector("a"));
}

function move(by) {
  const items = all("[data-item]").filter((one) => one.checkVisibility());
  const at = items.includes(document.activeElement) ? document.activeElement : items.find((one) => one.ariaCurrent);
  const next = at ? items[items.indexOf(at) + by] : items[0];
  next?.focus();
  if (next?.matches("[data-step]")) showStep(next, true);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-step]"), column = event.target.closest(".chart a");
  const setter = event.target.closest("a[data-sets]"), isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (column && isTouch && !column.matches("[data-read]")) { // a finger cannot hover, so the first tap only reads
    event.preventDefault();
    readOut(column);
  } else if (link && isPlain) {
    event.preventDefault();
    showStep(link, false);
  } else if (setter && isPlain) {
    event.preventDefault();
    filter(changesOf(setter, new URL(setter.href).searchParams));
  } else if (event.target.matches("[data-copy]") && navigator.clipboard) {
    event.preventDefault();
    copy(event.target);
  } else if (event.target.id === "theme") {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage["otel-agent theme"] = root.dataset.theme = isDark ? "light" : "dark";
  }
});

document.addEventListener("pointerdown", (event) => (isTouch = event.pointerType === "touch"));

// A thumb leaves the focus where it is, such as in a comment.
document.addEventListener("mousedown", (event) => event.target.closest("#thumbs button") && event.preventDefault());

document.addEventListener("pointerover", (event) => {
  if (event.pointerType !== "touch") readOut(event.target.closest(".stacks a"));
});

document.addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-filters]") && target.type !== "text") { // a condition is applied with Enter
    const isTyped = target.type === "search";
    clearTimeout(typing);
    typing = setTimeout(() => filter([], isTyped && new URLSearchParams(location.search).has("q")), isTyped ? TYPING_MS : 0);
  } else if (target.id === "comment") {
    target.form.querySelector("output").textContent = "";
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-filters], [data-sets], [data-api], #thumbs")) return;
  event.preventDefault();
  if (form.dataset.api) saveInTurn(form);
  else if (form.id === "thumbs") rate(event.submitter);
  else filter(form.dataset.sets ? changesOf(form, new FormData(form)) : []);
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event, isCommand = (event.ctrlKey && !event.altKey) || event.metaKey;
  if (target.matches("input, textarea, select")) {
    if (key === "Enter" && (isCommand || target.type === "text")) target.form.requestSubmit();
    if (key === "Escape" && !event.isComposing) {
      event.preventDefault(); // or a search field would be emptied
      target.blur();
    }
  } else if (isCommand) {
    return;
  } else if (target.matches(".stacks") && key.startsWith("Arrow")) {
    event.preventDefault();
    readNextBand(target, key);
  } else if (target.matches(".chart") && ["ArrowLeft", "ArrowRight", "Enter"].includes(key)) {
    const columns = all("a", target), at = columns.findIndex((one) => one.matches("[data-read]"));
    event.preventDefault();
    if (key === "Enter") target.nextElementSibling.querySelector("a")?.click();
    else readOut(at < 0 ? columns.at(key === "ArrowLeft" ? -1 : 0) : columns[at + (key === "ArrowLeft" ? -1 : 1)]);
  } else if (key === "j" || key === "k" || (target.closest("#waterfall") && ["ArrowDown", "ArrowUp"].includes(key))) {
    event.preventDefault();
    move(key === "j" || key === "ArrowDown" ? 1 : -1);
  } else {
    const bound = all("[data-key]").find((one) => one.dataset.key === key);
    if (!bound) return;
    event.preventDefault();
    if (bound.matches("input, textarea")) bound.focus();
    else bound.click();
  }
});

addEventListener("beforeunload", (event) => {
  const comment = byId("comment");
  if (comment && comment.value !== comment.defaultValue) event.preventDefault();
});

addEventListener("popstate", () => {
  if (shownUrl === withoutHash()) return; // a jump within the page
  shownUrl = withoutHash();
  if (byId("detail")) loadStep().then(markStep);
  else location.reload();
});

document.addEventListener("DOMContentLoaded", () => {
  markStep();
  showChosenMessage();
});
document.addEventListener("loaded", () => {
  oneStop();
  for (const chart of all(".chart")) {
    const column = chart.querySelector("[data-read]"), shown = chart.nextElementSibling.firstChild;
    if (!column) shown?.remove();
    else if (shown?.textContent !== column.querySelector("title").textContent) readOut(column);
    else shown.href = column.getAttribute("href");
  }
  const comment = byId("comment"), stored = byId("stored-comment")?.textContent;
  if (stored === undefined || saving || stored === comment.form.elements.previous.value) return;
  const said = comment.form.querySelector("output");
  if (said.textContent === "Saved") said.textContent = ""; // somebody has changed it since
  if (comment.value === comment.defaultValue && comment !== document.activeElement) {
    comment.value = comment.defaultValue = comment.form.elements.previous.value = stored;
  }
});

// The server counts days and shows times in the zone that this cookie names.
const zone = Intl.DateTimeFormat().resolvedOptions().timeZone, zoneCookie = `otel_agent_tz=${zone}`;
const hasZoneCookie = () => document.cookie.split("; ").includes(zoneCookie);
if (!hasZoneCookie()) {
  document.cookie = `${zoneCookie}; path=/; max-age=31536000; samesite=lax`;
  if (hasZoneCookie() && root.dataset.zone !== zone) location.reload();
}

// Last, since a browser may refuse storage.
if (localStorage["otel-agent theme"]) root.dataset.theme = localStorage["otel-agent theme"];
