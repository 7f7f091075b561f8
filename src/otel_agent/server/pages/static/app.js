// The pages work without this. It keeps them current, swaps parts in place, and adds keys.
"use strict";

const POLL_MS = 2000, TYPING_MS = 200;
const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);

const served = new Map(); // each region as the server last sent it
let latest = 0, waiting = 0, typing;

// Fetch a page, and take over those of its regions that `selector` names. The newest request wins.
async function load(url, selector) {
  const ticket = ++latest;
  waiting++;
  try {
    const response = await fetch(url, { headers: { "x-refresh": "1" } });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok) throw new Error(page.querySelector("h1")?.textContent ?? response.statusText);
    if (ticket === latest) all(selector, page).forEach(replace);
    document.querySelector(".top a.plain").search = location.search;
    byId("trouble").textContent = "";
  } catch (error) {
    byId("trouble").textContent = error instanceof TypeError ? "The server does not answer" : error.message;
  } finally {
    waiting--;
  }
}

// What is open, focused or scrolled stays so.
function replace(fresh) {
  const old = byId(fresh.id), html = fresh.outerHTML;
  if (!old || served.get(fresh.id) === html) return;
  served.set(fresh.id, html);
  const open = new Map(all("details[id]", old).map((one) => [one.id, one.open]));
  const focused = old.contains(document.activeElement) && document.activeElement.id;
  const isSame = old.dataset.shows === fresh.dataset.shows;
  const scrolled = isSame ? [old, ...all("[id]", old)].map((one) => [one.id, one.scrollTop]) : [];
  for (const one of all("details[id]", fresh)) one.open = open.get(one.id) ?? one.open;
  old.replaceWith(fresh);
  for (const [id, top] of scrolled) if (top) byId(id)?.scrollTo(0, top);
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

async function poll() {
  const isReading = !getSelection().isCollapsed && !document.activeElement.matches("input, textarea");
  if (document.querySelector("[data-live]") && !document.hidden && !waiting && !isReading) {
    await load(location.href, "[data-region]");
  }
  setTimeout(poll, POLL_MS);
}

function visit(url, isSmallStep) {
  history[isSmallStep ? "replaceState" : "pushState"](null, "", url);
}

function markStep() {
  const step = byId(byId("detail")?.dataset.shows), list = byId("waterfall");
  if (!step) return;
  all("[aria-current]", list).forEach((one) => one.removeAttribute("aria-current"));
  step.setAttribute("aria-current", "true");
  for (let fold = step; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  const top = step.getBoundingClientRect().top - list.getBoundingClientRect().top;
  if (top < step.offsetHeight || top > list.clientHeight - step.offsetHeight) list.scrollBy(0, top - list.clientHeight / 2);
}

// A long chat's list holds only the steps around the chosen one.
const loadStep = () => load(location.href, document.querySelector("[data-partial]") ? "#steps, #detail" : "#detail");

async function showStep(link, byKey) {
  visit(link.getAttribute("href"), byKey);
  await loadStep();
  markStep();
  if (byKey) byId(byId("detail").dataset.shows)?.focus({ preventScroll: true });
  if (!byKey) byId("detail").firstElementChild.scrollIntoView({ block: "nearest" });
}

function filter(form, isTyped) {
  clearTimeout(typing);
  const url = new URL(form.getAttribute("action"), location.href);
  url.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  if (url.href === location.href) return;
  visit(url, isTyped && new URLSearchParams(location.search).has("q"));
  load(url, "[data-region]");
}

async function saveComment(form) {
  const { comment } = form.elements, said = form.querySelector("output"), text = comment.value;
  try {
    const response = await fetch(form.dataset.api, { method: "PUT", body: JSON.stringify({ comment: text }) });
    if (!response.ok) throw new Error((await response.json()).error);
    comment.defaultValue = text;
    said.textContent = "Saved";
  } catch (error) {
    said.textContent = `Not saved: ${error.message}`;
  }
}

async function copy(link) {
  try {
    await navigator.clipboard.writeText(await (await fetch(link.href)).text());
    link.textContent = "Copied";
  } catch {
    location.assign(link.href); // to be copied by hand
  }
}

function move(by) {
  const items = all("[data-item]").filter((one) => one.checkVisibility());
  const at = items.includes(document.activeElement) ? document.activeElement : items.find((one) => one.ariaCurrent);
  const next = at ? items[items.indexOf(at) + by] : items[0];
  next?.focus();
  if (next?.matches("[data-step]")) showStep(next, true);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-step]");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey)) {
    event.preventDefault();
    showStep(link, false);
  } else if (event.target.matches("[data-copy]") && navigator.clipboard) {
    event.preventDefault();
    copy(event.target);
  } else if (event.target.id === "theme") {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    localStorage["otel-agent theme"] = root.dataset.theme = isDark ? "light" : "dark";
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-filters]") && target.type !== "text") { // a condition is applied with Enter
    const isTyped = target.type === "search";
    clearTimeout(typing);
    typing = setTimeout(filter, isTyped ? TYPING_MS : 0, target.form, isTyped);
  } else if (target.id === "comment") {
    target.form.querySelector("output").textContent = "";
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-filters], [data-api]")) return;
  event.preventDefault();
  if (form.dataset.api) saveComment(form);
  else filter(form, true);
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
  } else if (key === "j" || key === "k") {
    move(key === "j" ? 1 : -1);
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
  if (byId("detail")) loadStep().then(markStep);
  else if (!location.hash) location.reload(); // a hash is the skip link's
});

document.addEventListener("DOMContentLoaded", () => {
  all("[data-region]").forEach((one) => served.set(one.id, one.outerHTML));
  markStep();
  setTimeout(poll, document.querySelector("[data-live=now]") ? 0 : POLL_MS);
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
